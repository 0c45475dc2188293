package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/tenant/idempotency"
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

// refuseCutResult fails code whose value did not fit, since the start of a value passes for another value.
func (o *Outcome) refuseCutResult() {
	if o.Output.ResultCut && o.Exit.GetHasResult() {
		o.Exit.Code, o.Exit.HasResult = 1, false
		o.Exit.Failure = fmt.Sprintf("OutputError: the code ran, and the repr of its value is over the limit of %d bytes (limits.output_bytes): write it to a file", o.Output.Limit)
	}
}

// visit runs a call to a sandbox's guest, waking it if need be. The sandbox is not idle meanwhile.
func (m *Manager) visit(ctx context.Context, id string, call func(*guest.Client, Record) error) error {
	return m.visitSandbox(ctx, id, func(_ *sandbox, client *guest.Client, record Record) error { return call(client, record) })
}

func (m *Manager) visitSandbox(ctx context.Context, id string, call func(*sandbox, *guest.Client, Record) error) error {
	s, err := m.find(ctx, id)
	if err != nil {
		return err
	}
	client, record := s.enter()
	if client == nil {
		if _, err := m.awake(ctx, id, nil, func(s *sandbox) { client, record = s.enter() }); err != nil {
			return err
		}
	}
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.calls--
		if s.lastUsed = time.Now(); s.record.IdlePause > 0 || s.record.Lease > 0 {
			m.schedule(s)
		}
	}()
	return call(s, client, record)
}

// enter returns no client if the sandbox cannot take a call at the moment.
func (s *sandbox) enter() (*guest.Client, Record) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.instance == nil || s.leaving {
		return nil, s.record
	}
	s.calls++
	return s.instance.Guest, s.record
}

func (command Command) check() error {
	if len(command.Args) == 0 || command.Args[0] == "" {
		return errdefs.Invalid.Errorf("args must name a program")
	}
	return errors.Join(guest.CheckText("args", command.Args...), guest.CheckText("cwd", command.Dir),
		guest.CheckText("user", command.User), guest.CheckEnv(command.Env))
}

// command fills in the sandbox's environment and its image's defaults.
func (r Record) command(ctx context.Context, command Command) guest.Command {
	if !path.IsAbs(command.Dir) && r.Dir != "" {
		command.Dir = path.Join(r.Dir, command.Dir)
	}
	return guest.Command{
		Job: uint64(idempotency.Of(ctx)), Args: command.Args, Env: guest.MergeEnv(r.Env, command.Env),
		Dir: command.Dir, User: cmp.Or(command.User, r.User), Stdin: command.Stdin, Timeout: command.Timeout,
	}
}

func (r Record) code(ctx context.Context, source string, timeout time.Duration) guest.Code {
	return guest.Code{Job: uint64(idempotency.Of(ctx)), Source: source, Env: r.Env, Dir: r.Dir, User: r.User, Timeout: timeout}
}

// Exec runs a command to its end. If ctx ends first, so does the command.
func (m *Manager) Exec(ctx context.Context, id string, command Command) (*Outcome, error) {
	if err := command.check(); err != nil {
		return nil, err
	}
	entry := history.Entry{Kind: history.Exec, Text: history.CommandText(command.Args), Job: uint64(idempotency.Of(ctx))}
	return m.runStep(ctx, id, entry, func(client *guest.Client, record Record, sink guest.Sink) (*wire.Exit, error) {
		return client.Run(ctx, record.command(ctx, command), sink)
	})
}

// Eval runs Python in the warm interpreter, which keeps its variables.
func (m *Manager) Eval(ctx context.Context, id, code string, timeout time.Duration) (*Outcome, error) {
	entry := history.Entry{Kind: history.Eval, Text: code, Job: uint64(idempotency.Of(ctx))}
	return m.runStep(ctx, id, entry, func(client *guest.Client, record Record, sink guest.Sink) (*wire.Exit, error) {
		return client.Eval(ctx, record.code(ctx, code, timeout), sink)
	})
}

// Ping asks the sandbox's agent about the warm interpreter.
func (m *Manager) Ping(ctx context.Context, id string) (pong *wire.Pong, err error) {
	err = m.visit(ctx, id, func(client *guest.Client, _ Record) error {
		pong, err = client.Ping(ctx)
		return err
	})
	return pong, err
}

// Usage is as the sandbox's guest sees it.
func (m *Manager) Usage(ctx context.Context, id string) (usage *wire.Usage, err error) {
	err = m.visit(ctx, id, func(client *guest.Client, _ Record) error {
		usage, err = client.Usage(ctx)
		return err
	})
	return usage, err
}
