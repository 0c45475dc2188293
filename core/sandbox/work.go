package sandbox

import (
	"context"
	"errors"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

// Command is a program to run in a sandbox.
type Command struct {
	Args []string
	// Env is laid over the sandbox's own.
	Env       map[string]string
	Dir, User string
	Stdin     []byte
	// Timeout is 0 for none.
	Timeout time.Duration
}

// Outcome is a job's end, and as much of its output as the limits keep.
type Outcome struct {
	Exit   *wire.Exit
	Output guest.Capture
}

// guestOf returns the guest of a sandbox that can take calls.
func (m *Manager) guestOf(id string) (*guest.Client, Record, error) {
	s, err := m.find(id)
	if err != nil {
		return nil, Record{}, err
	}
	record, inst := s.current()
	if inst == nil {
		return nil, record, errdefs.Conflict.Errorf("sandbox %s has failed: %s", id, record.Reason)
	}
	return inst.Guest, record, nil
}

// Exec runs a command to its end. If ctx ends first, so does the command.
func (m *Manager) Exec(ctx context.Context, id string, command Command) (*Outcome, error) {
	if len(command.Args) == 0 || command.Args[0] == "" {
		return nil, errdefs.Invalid.Errorf("args must name a program")
	}
	err := errors.Join(guest.CheckText("args", command.Args...), guest.CheckText("cwd", command.Dir),
		guest.CheckText("user", command.User), guest.CheckEnv(command.Env))
	if err != nil {
		return nil, err
	}
	client, record, err := m.guestOf(id)
	if err != nil {
		return nil, err
	}
	outcome := m.newOutcome()
	outcome.Exit, err = client.Run(ctx, guest.Command{
		Args: command.Args, Env: guest.MergeEnv(record.Env, command.Env),
		Dir: command.Dir, User: command.User, Stdin: command.Stdin, Timeout: command.Timeout,
	}, outcome.Output.Sink())
	return outcome, err
}

// Eval runs Python in the warm interpreter, which keeps its variables.
func (m *Manager) Eval(ctx context.Context, id, code string, timeout time.Duration) (*Outcome, error) {
	client, record, err := m.guestOf(id)
	if err != nil {
		return nil, err
	}
	outcome := m.newOutcome()
	outcome.Exit, err = client.Eval(ctx, guest.Code{Source: code, Env: record.Env, Timeout: timeout}, outcome.Output.Sink())
	return outcome, err
}

func (m *Manager) newOutcome() *Outcome {
	return &Outcome{Output: guest.Capture{Limit: m.parts.Limits.OutputBytes}}
}

// Ping asks the sandbox's agent about the warm interpreter.
func (m *Manager) Ping(ctx context.Context, id string) (*wire.Pong, error) {
	client, _, err := m.guestOf(id)
	if err != nil {
		return nil, err
	}
	return client.Ping(ctx)
}
