// Package codec turns the bodies that several bridges share into core's types, and back.
package codec

import (
	"context"
	"math"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox/commands"
)

const maxTimeoutSecs = 365 * 24 * 60 * 60

// Duration rounds up, since 0 means no limit.
func Duration(seconds float64) time.Duration {
	return time.Duration(math.Ceil(seconds * float64(time.Second)))
}

// ProcessSpec checks what a schema would, since a websocket's messages have none.
func ProcessSpec(request api.ProcessRequest) (spec commands.ProcessSpec, err error) {
	if request.TimeoutSecs < 0 || request.TimeoutSecs > maxTimeoutSecs {
		return spec, errdefs.Invalid.Errorf("timeout_secs is %g, and must be from 0 to %d", request.TimeoutSecs, maxTimeoutSecs)
	}
	spec = commands.ProcessSpec{Code: request.Code, OpenStdin: request.Stdin, Command: commands.Command{
		Args: request.Args, Env: request.Env, Dir: request.Cwd, User: request.User, Service: request.Service, Session: request.Session,
		Timeout: Duration(request.TimeoutSecs),
	}}
	if request.PTY != nil {
		spec.Terminal, err = window(*request.PTY)
	}
	return spec, err
}

func window(size api.Window) (*wire.Window, error) {
	if min(size.Cols, size.Rows) < 1 || max(size.Cols, size.Rows) > math.MaxUint16 {
		return nil, errdefs.Invalid.Errorf("cols and rows are %d and %d, and must be from 1 to %d", size.Cols, size.Rows, math.MaxUint16)
	}
	return &wire.Window{Cols: uint32(size.Cols), Rows: uint32(size.Rows)}, nil
}

// Resize gives a process's terminal a size.
func Resize(ctx context.Context, processes *commands.Service, ref commands.ProcessRef, size api.Window) error {
	resized, err := window(size)
	if err == nil {
		_, err = processes.Control(ctx, ref, &wire.Control{Action: &wire.Control_Resize{Resize: resized}})
	}
	return err
}

// Kill is the control that ends a process.
func Kill() *wire.Control { return &wire.Control{Action: &wire.Control_Kill{Kill: true}} }

// Process encodes a process.
func Process(process commands.Process) api.Process {
	kind := "command"
	if process.GetKeep() == wire.Keep_KEEP_SERVICE {
		kind = "service"
	} else if len(process.GetArgs()) == 0 {
		kind = "code"
	}
	return api.Process{
		ID: process.ID(), Pid: int(process.GetPid()), Args: append([]string{}, process.GetArgs()...), Kind: kind, PTY: process.GetTerminal(),
		Running: process.GetExit() == nil, StartedAtUnix: float64(process.GetStartedUnixNanos()/1e6) / 1000, Epoch: process.Epoch,
		OutputOffset: process.GetOutputOffset(), InputOffset: process.GetInputOffset(), Exit: Exit(process.GetExit()),
	}
}

// Exit is nil for a process that runs.
func Exit(exit *wire.Exit) *api.ProcessExit {
	if exit == nil {
		return nil
	}
	encoded := &api.ProcessExit{
		ExitCode: guest.ExitCode(exit), TimedOut: exit.GetTimedOut(), OOMKilled: exit.GetOomKilled(),
		DurationMS: float64(exit.GetDurationMicros()) / 1000, HasResult: exit.GetHasResult(),
	}
	if exit.GetFailure() != "" {
		encoded.Error = new(exit.GetFailure())
	}
	return encoded
}
