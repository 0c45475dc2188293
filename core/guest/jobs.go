package guest

import (
	"context"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

// Command is a program to run in the guest, without a shell.
type Command struct {
	Args []string
	// Env is the whole environment, as NAME=value.
	Env   []string
	Dir   string
	User  string
	Stdin []byte
	// Timeout ends the command and all that it started. 0 is no limit.
	Timeout time.Duration
}

// Code is Python for the warm interpreter.
type Code struct {
	Source string
	// Env is the interpreter's environment, as NAME=value.
	Env []string
	// Timeout interrupts the code. 0 is no limit.
	Timeout time.Duration
}

// Sink receives a job's output in the order of its writing.
type Sink struct {
	Write func(stream wire.Stream, data []byte)
	// Live delivers output as it is written, at the price of more round trips.
	Live bool
}

// Run runs a command to its end. If ctx ends first, so does the command.
func (c *Client) Run(ctx context.Context, command Command, sink Sink) (*wire.Exit, error) {
	start := &wire.Start{Env: command.Env, Work: &wire.Start_Command{Command: &wire.Command{
		Args: command.Args, Dir: command.Dir, User: command.User, Stdin: len(command.Stdin) > 0,
	}}}
	return c.runJob(ctx, start, command.Timeout, command.Stdin, sink)
}

// Eval runs code to its end. If ctx ends first, the code is interrupted.
func (c *Client) Eval(ctx context.Context, code Code, sink Sink) (*wire.Exit, error) {
	start := &wire.Start{Env: code.Env, Work: &wire.Start_Code{Code: code.Source}}
	return c.runJob(ctx, start, code.Timeout, nil, sink)
}

func (c *Client) runJob(ctx context.Context, start *wire.Start, timeout time.Duration, stdin []byte, sink Sink) (exit *wire.Exit, err error) {
	var cancel context.CancelFunc
	if timeout > 0 {
		ctx, cancel = withPatience(ctx, timeout)
	} else {
		ctx, cancel = context.WithCancel(ctx)
	}
	defer cancel()

	start.Job, start.Batch = newID(), !sink.Live
	start.TimeoutMillis = (timeout + time.Millisecond - 1).Milliseconds()
	defer func() {
		c.noteFinished(start.Job)
		if err != nil {
			// The job may still run, so its release cannot wait for the next call.
			go func() { _, _ = c.Ping(context.WithoutCancel(ctx)) }()
		}
	}()

	reply, err := c.call(ctx, &wire.Request{Op: &wire.Request_Start{Start: start}})
	if err == nil && len(stdin) > 0 {
		go c.feed(ctx, start.Job, stdin)
	}
	for offset := uint64(0); err == nil; {
		output := reply.GetOutput()
		if output == nil || output.GetOffset() != offset {
			return nil, errdefs.Unavailable.Errorf("the guest lost output at byte %d", offset)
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

// feed stops at the first error: either the command reads no more, or its reader fails too.
func (c *Client) feed(ctx context.Context, job uint64, stdin []byte) {
	for offset := 0; offset < len(stdin); offset += wire.MaxData {
		end := min(offset+wire.MaxData, len(stdin))
		write := &wire.Write{Job: job, Offset: uint64(offset), Data: stdin[offset:end], Close: end == len(stdin)}
		if _, err := c.call(ctx, &wire.Request{Op: &wire.Request_Write{Write: write}}); err != nil {
			return
		}
	}
}

// Capture keeps the start of each of a job's streams.
type Capture struct {
	// Limit is the most bytes kept of one stream.
	Limit     int64
	Truncated bool
	streams   [wire.Stream_STREAM_TRACEBACK + 1][]byte
}

// Sink returns the sink that fills the capture.
func (c *Capture) Sink() Sink {
	return Sink{Write: func(stream wire.Stream, data []byte) {
		if stream < 0 || int(stream) >= len(c.streams) {
			return
		}
		if room := c.Limit - int64(len(c.streams[stream])); int64(len(data)) > room {
			data, c.Truncated = data[:room], true
		}
		c.streams[stream] = append(c.streams[stream], data...)
	}}
}

// Bytes returns what was kept of a stream.
func (c *Capture) Bytes(stream wire.Stream) []byte { return c.streams[stream] }
