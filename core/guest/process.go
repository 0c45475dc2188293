package guest

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

// Process is work that belongs to the guest, and runs on without its caller.
type Process struct {
	// Command is run unless there is Code. Its Stdin is not used.
	Command Command
	Code    *Code
	// OpenStdin keeps a command's input open, as Terminal does too.
	OpenStdin bool
	Terminal  *wire.Window
	// Service marks a process that does not make its sandbox busy.
	Service bool
	// Note comes back in the answer to each Control.
	Note []byte
}

// StartProcess returns once the process runs, or has failed to start.
func (c jobs) StartProcess(ctx context.Context, process Process) (*wire.Process, error) {
	start := process.Command.start()
	start.GetCommand().Stdin, start.GetCommand().Terminal = process.OpenStdin, process.Terminal
	if process.Code != nil {
		start = process.Code.start()
	}
	start.Note = process.Note
	if start.Job, start.Keep = cmp.Or(start.GetJob(), newID()), wire.Keep_KEEP_PROCESS; process.Service {
		start.Keep = wire.Keep_KEEP_SERVICE
	}
	reply, err := c.callPromptly(ctx, &wire.Request{Op: &wire.Request_Start{Start: start.Guarded()}})
	if errors.Is(err, errUnknownJob) {
		return nil, errRanBefore
	} else if err != nil {
		c.release(ctx, start.Job, true) // nobody knows its id
	}
	return described(reply, err)
}

func described(reply *wire.Reply, err error) (*wire.Process, error) {
	if err != nil {
		return nil, processError(err)
	}
	if list := reply.GetProcesses().GetProcesses(); len(list) == 1 {
		return list[0], nil
	}
	return nil, errdefs.Unavailable.Errorf("the guest did not describe the process")
}

func processError(err error) error {
	if errors.Is(err, errUnknownJob) {
		return errdefs.NotFound.Errorf("process not found: it never ran in this guest, or it ended long ago")
	}
	return err
}

// Processes lists those that run and the last that ended, the oldest first.
func (c jobs) Processes(ctx context.Context) ([]*wire.Process, error) {
	reply, err := c.callPromptly(ctx, &wire.Request{Op: &wire.Request_List{List: &wire.List{}}})
	return reply.GetProcesses().GetProcesses(), err
}

// LastBusy returns when a process other than a service last ran, by the guest's clock. It is zero if none has.
func (c jobs) LastBusy(ctx context.Context) (last time.Time, err error) {
	processes, err := c.Processes(ctx)
	for _, process := range processes {
		ended := time.Unix(0, process.GetStartedUnixNanos()).Add(time.Duration(process.GetExit().GetDurationMicros()) * time.Microsecond)
		if process.GetExit() == nil {
			ended = time.Now()
		}
		if process.GetKeep() == wire.Keep_KEEP_PROCESS && ended.After(last) {
			last = ended
		}
	}
	return last, err
}

// Control acts on a process and describes it. With no action it only describes.
func (c jobs) Control(ctx context.Context, control *wire.Control) (*wire.Process, error) {
	control.Id = newID()
	return described(c.call(ctx, &wire.Request{Op: &wire.Request_Control{Control: control}}))
}

// Input is data for a process.
type Input struct {
	Data []byte
	// Offset is that of Data's first byte. Without one, Data is appended.
	Offset *uint64
	Close  bool
}

// Feed returns once the process has taken the input, or takes no more.
func (c jobs) Feed(ctx context.Context, job uint64, input Input) (*wire.Taken, error) {
	for sent := 0; ; {
		end := min(sent+wire.MaxData, len(input.Data))
		write := &wire.Write{Job: job, Id: newID(), Data: input.Data[sent:end], Close: input.Close && end == len(input.Data)}
		if input.Offset != nil {
			write.Id, write.Offset = 0, *input.Offset+uint64(sent)
		}
		taken, err := c.write(ctx, write)
		if sent = end; err != nil || taken.GetClosed() || sent == len(input.Data) {
			return cmp.Or(taken, &wire.Taken{}), processError(err)
		}
	}
}
