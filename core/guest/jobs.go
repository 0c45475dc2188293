package guest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

// jobs are the work in a guest that has input and output: commands, code, processes and connections.
type jobs struct{ *channel }

// Command is a program to run in the guest, without a shell.
type Command struct {
	// Job, unless it is 0, is an id under which the guest runs it at most once.
	Job  uint64
	Args []string
	// Env is the whole environment, as NAME=value.
	Env  []string
	Dir  string
	User string
	// Service names the Compose service in whose container it runs.
	Service string
	// Session names the shell session that runs the only one of Args.
	Session string
	// Stdin is nil for no input.
	Stdin io.Reader
	// Step makes it a Dockerfile's RUN.
	Step *wire.BuildStep
	// Timeout ends the command and all that it started. 0 is no limit.
	Timeout time.Duration
}

// Code is Python for the warm interpreter.
type Code struct {
	// Job is as a Command's.
	Job    uint64
	Source string
	// Env is the interpreter's environment, as NAME=value.
	Env []string
	// Dir and User are for the start of an interpreter.
	Dir, User string
	// Timeout interrupts the code. 0 is no limit.
	Timeout time.Duration
	// AsValue asks for the result as data, in place of its repr.
	AsValue bool
}

// Sink receives a job's output in the order of its writing.
type Sink struct {
	Write func(stream wire.Stream, data []byte)
	// Live delivers output as it is written, at the price of more round trips.
	Live bool
}

func (command Command) start() *wire.Start {
	return &wire.Start{Job: command.Job, Env: command.Env, TimeoutMillis: millis(command.Timeout), Work: &wire.Start_Command{Command: &wire.Command{
		Args: splitScript(command.Args), Dir: command.Dir, User: command.User, Service: command.Service, Session: command.Session,
		Stdin: command.Stdin != nil, Step: command.Step,
	}}}
}

func (code Code) start() *wire.Start {
	return &wire.Start{
		Job: code.Job, Env: code.Env, Dir: code.Dir, User: code.User, TimeoutMillis: millis(code.Timeout), AsValue: code.AsValue, Work: &wire.Start_Code{Code: code.Source},
	}
}

// millis rounds up, since 0 is no limit.
func millis(timeout time.Duration) int64 { return (timeout + time.Millisecond - 1).Milliseconds() }

// Run runs a command to its end. If ctx ends first, so does the command.
func (c jobs) Run(ctx context.Context, command Command, sink Sink) (*wire.Exit, error) {
	return c.runJob(ctx, command.start(), command.Stdin, sink)
}

// Eval runs code to its end. If ctx ends first, the code is interrupted.
func (c jobs) Eval(ctx context.Context, code Code, sink Sink) (*wire.Exit, error) {
	return c.runJob(ctx, code.start(), nil, sink)
}

func (c jobs) runJob(ctx context.Context, start *wire.Start, input io.Reader, sink Sink) (exit *wire.Exit, err error) {
	var feeding sync.WaitGroup
	defer feeding.Wait()
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	if timeout := start.GetTimeoutMillis(); timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = withPatience(ctx, time.Duration(timeout)*time.Millisecond)
		defer cancel()
	}

	named := start.GetJob() != 0
	start.Job, start.Batch = cmp.Or(start.GetJob(), newID()), !sink.Live
	defer func() { c.release(ctx, start.Job, err != nil) }()

	reply, err := c.call(ctx, &wire.Request{Op: &wire.Request_Start{Start: start.Guarded()}})
	if named && (errors.Is(err, errUnknownJob) || reply.GetOutput().GetOffset() > 0) {
		return nil, errRanBefore
	}
	if err == nil && input != nil {
		feeding.Go(func() {
			if err := c.feed(ctx, start.Job, input); err != nil {
				abort(err)
			}
		})
	}
	for offset := uint64(0); err == nil; {
		output := reply.GetOutput()
		if output == nil || output.GetOffset() != offset {
			return nil, errLostOutput(offset)
		}
		for _, chunk := range output.GetChunks() {
			sink.Write(chunk.GetStream(), chunk.GetData())
			offset += uint64(len(chunk.GetData()))
		}
		if output.GetExit() != nil {
			return output.GetExit(), nil
		}
		reply, err = c.call(ctx, &wire.Request{Op: &wire.Request_Read{Read: &wire.Read{Job: start.Job, Offset: offset, Batch: start.Batch}}})
	}
	return nil, err
}

var errRanBefore = errdefs.Conflict.Errorf("the call with this Idempotency-Key has run before, in whole or in part, and its output is lost")

func errLostOutput(offset uint64) error {
	return errdefs.Unavailable.Errorf("the guest lost output at byte %d", offset)
}

// release rides on the next request, which for a job that may still run is sent now.
func (c jobs) release(ctx context.Context, job uint64, running bool) {
	c.noteFinished(job)
	if running {
		go func() { _, _ = c.latest().Ping(context.WithoutCancel(ctx)) }()
	}
}

// feed returns only a failure of input. After any other, the job reads no more or its reader fails too.
func (c jobs) feed(ctx context.Context, job uint64, input io.Reader) error {
	var data bytes.Buffer
	for offset, more := uint64(0), true; more; offset += uint64(data.Len()) {
		data.Reset()
		piece := min(max(offset, wire.MaxData), wire.MaxBulk)
		if _, err := data.ReadFrom(io.LimitReader(input, int64(piece))); err != nil {
			return err
		}
		last := uint64(data.Len()) < piece
		taken, err := c.write(ctx, &wire.Write{Job: job, Offset: offset, Data: data.Bytes(), Close: last})
		more = err == nil && !last && !taken.GetClosed()
	}
	return nil
}

func (c jobs) write(ctx context.Context, write *wire.Write) (*wire.Taken, error) {
	reply, err := c.call(ctx, &wire.Request{Op: &wire.Request_Write{Write: write}})
	return reply.GetTaken(), err
}

// Capture keeps the start of each of a job's streams.
type Capture struct {
	// Limit is the most bytes kept of one stream.
	Limit     int64
	Truncated bool
	// ResultCut says that the value of code is among what was truncated.
	ResultCut bool
	streams   [wire.Stream_STREAM_DISPLAY + 1][]byte
}

// Sink returns the sink that fills the capture.
func (c *Capture) Sink() Sink {
	return Sink{Write: func(stream wire.Stream, data []byte) {
		if stream < 0 || int(stream) >= len(c.streams) {
			return
		}
		if room := c.Limit - int64(len(c.streams[stream])); int64(len(data)) > room {
			data, c.Truncated = data[:room], true
			c.ResultCut = c.ResultCut || stream == wire.Stream_STREAM_RESULT
		}
		c.streams[stream] = append(c.streams[stream], data...)
	}}
}

// Bytes returns what was kept of a stream.
func (c *Capture) Bytes(stream wire.Stream) []byte { return c.streams[stream] }

// The exit codes of a job that has none of its own, as timeout(1) and the shells have them.
const (
	ExitTimedOut  = 124
	ExitCannotRun = 126
	ExitNotFound  = 127
)

// ExitCode is the code that users see, which is -N after signal N.
// The agent in a snapshot never changes, so this reads what every agent reports: 1, and a failure in words.
func ExitCode(exit *wire.Exit) int {
	errno, failure := syscall.Errno(exit.GetErrno()), exit.GetFailure()
	switch {
	case exit.GetTimedOut():
		return ExitTimedOut
	case errno == syscall.ENOENT:
		return ExitNotFound
	case errno != 0, strings.HasPrefix(failure, "the working directory "), strings.HasPrefix(failure, "the guest has no "):
		return ExitCannotRun
	case strings.Contains(failure, ": command not found in PATH"):
		return ExitNotFound
	}
	return int(exit.GetCode())
}

// ShellStatus turns a job's exit code, which is -N after signal N, into what a shell would report.
func ShellStatus(code int) int {
	if code < 0 {
		return 128 - code
	}
	return code
}
