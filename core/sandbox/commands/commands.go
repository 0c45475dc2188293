// Package commands runs commands, code, processes and file operations in a sandbox's guest.
package commands

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/tenant/idempotency"
)

const maxSessionName = 128

var errSessionInput = errdefs.Invalid.Errorf("a command in a session has no input and no terminal: use a here-document, or run it outside the session")

// Service runs commands in one host's sandboxes.
type Service struct {
	m       *sandbox.Manager
	history *history.Service
}

// New returns a service that records each command as a step.
func New(m *sandbox.Manager, steps *history.Service) *Service { return &Service{m, steps} }

// Command is a program to run in a sandbox.
type Command struct {
	Args []string
	// Env is laid over the sandbox's own.
	Env       map[string]string
	Dir, User string
	// Service names the Compose service in whose container it runs.
	Service string
	// Session names the shell session that runs the only one of Args.
	Session string
	Stdin   []byte
	// Timeout is 0 for none.
	Timeout time.Duration
}

// Code is Python for the warm interpreter.
type Code struct {
	Source string
	// Title is what the history says in place of Source.
	Title string
	// AsValue asks for the result as data, in place of its repr.
	AsValue bool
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
		o.Exit.Failure = fmt.Sprintf("OutputError: the code ran, and its result is over the limit of %d bytes (limits.output_bytes): write it to a file", o.Output.Limit)
	}
}

func (command Command) check() error {
	args := command.Args
	switch {
	case command.Session == "" && (len(args) == 0 || args[0] == ""):
		return errdefs.Invalid.Errorf("args must name a program")
	case command.Session == "":
	case len(command.Session) > maxSessionName:
		return errdefs.Invalid.Errorf("a session's name is over the limit of %d bytes", maxSessionName)
	case len(args) != 1:
		return errdefs.Invalid.Errorf("a session takes one command line, as the only element of args")
	case len(command.Stdin) > 0:
		return errSessionInput
	default:
		args = guest.Shell(args[0])
	}
	return errors.Join(guest.CheckArgs("args", args), guest.CheckText("cwd", command.Dir), guest.CheckService(command.Service),
		guest.CheckText("user", command.User), guest.CheckEnv(command.Env))
}

// text is what the history says.
func (command Command) text() string {
	if command.Session != "" {
		return command.Args[0]
	}
	return history.CommandText(command.Args)
}

// in fills in the sandbox's environment and its image's defaults.
func (command Command) in(ctx context.Context, r sandbox.Record) guest.Command {
	r = defaultsFor(r, command.Service)
	if !path.IsAbs(command.Dir) && r.Dir != "" {
		command.Dir = path.Join(r.Dir, command.Dir)
	}
	filled := guest.Command{
		Job: uint64(idempotency.Of(ctx)), Args: command.Args, Env: guest.MergeEnv(r.Env, command.Env),
		Dir: command.Dir, User: cmp.Or(command.User, r.User), Service: command.Service, Session: command.Session, Timeout: command.Timeout,
	}
	if len(command.Stdin) > 0 {
		filled.Stdin = bytes.NewReader(command.Stdin)
	}
	return filled
}

// defaultsFor leaves a service only the variables and the secrets of the spawn. The rest comes from its container.
func defaultsFor(r sandbox.Record, service string) sandbox.Record {
	if service != "" {
		r.Env, r.Dir, r.User = r.Secrets.Env(guest.MergeEnv(nil, r.OwnEnv)), "", ""
	}
	return r
}

func (code Code) in(ctx context.Context, r sandbox.Record) guest.Code {
	return guest.Code{Job: uint64(idempotency.Of(ctx)), Source: code.Source, Env: r.Env, Dir: r.Dir, User: r.User, Timeout: code.Timeout, AsValue: code.AsValue}
}

// Exec runs a command to its end. If ctx ends first, so does the command.
func (svc *Service) Exec(ctx context.Context, id string, command Command) (*Outcome, error) {
	if err := command.check(); err != nil {
		return nil, err
	}
	entry := history.Entry{Kind: history.Exec, Text: command.text(), Job: uint64(idempotency.Of(ctx))}
	return svc.runStep(ctx, id, entry, func(v sandbox.Visit, sink guest.Sink) (*wire.Exit, error) {
		return v.Guest.Run(ctx, command.in(ctx, v.Record), sink)
	})
}

// Eval runs Python in the warm interpreter, which keeps its variables.
func (svc *Service) Eval(ctx context.Context, id string, code Code) (*Outcome, error) {
	entry := history.Entry{Kind: history.Eval, Text: cmp.Or(code.Title, code.Source), Job: uint64(idempotency.Of(ctx))}
	return svc.runStep(ctx, id, entry, func(v sandbox.Visit, sink guest.Sink) (*wire.Exit, error) {
		return v.Guest.Eval(ctx, code.in(ctx, v.Record), sink)
	})
}

// Ping asks the sandbox's agent about the warm interpreter.
func (svc *Service) Ping(ctx context.Context, id string) (pong *wire.Pong, err error) {
	err = svc.m.Visit(ctx, id, func(v sandbox.Visit) error {
		pong, err = v.Guest.Ping(ctx)
		return err
	})
	return pong, err
}

// Usage is as the sandbox's guest sees it.
func (svc *Service) Usage(ctx context.Context, id string) (usage *wire.Usage, err error) {
	err = svc.m.Visit(ctx, id, func(v sandbox.Visit) error {
		usage, err = v.Guest.Usage(ctx)
		return err
	})
	return usage, err
}

// runStep is for a command or code whose caller waits for its end.
func (svc *Service) runStep(ctx context.Context, id string, entry history.Entry, run func(sandbox.Visit, guest.Sink) (*wire.Exit, error)) (*Outcome, error) {
	outcome := &Outcome{Output: guest.Capture{Limit: svc.m.Limits.OutputBytes}}
	return outcome, svc.m.Visit(ctx, id, func(v sandbox.Visit) error {
		index, err := svc.history.Begin(ctx, v.Sandbox, entry)
		if err != nil {
			return err
		}
		began, log := time.Now(), svc.history.Of(v.Sandbox)
		if outcome.Exit, err = run(v, outcome.Output.Sink()); err != nil {
			if _, ended := log.Recent(entry.Job); !ended {
				log.End(index, history.Outcome{Error: err.Error(), Duration: time.Since(began)})
			}
			return err
		}
		outcome.refuseCutResult()
		log.End(index, history.OutcomeOf(outcome.Exit, outcome.Output.Bytes(wire.Stream_STREAM_ERROR)))
		return nil
	})
}

// Files runs a file operation on a path in a sandbox. The path is given the
// image's directory, and the image's user unless one is named.
func (svc *Service) Files(ctx context.Context, id string, target guest.Path, operation func(*guest.Client, guest.Path) error) error {
	return svc.m.Visit(ctx, id, func(v sandbox.Visit) error {
		r := defaultsFor(v.Record, target.Service)
		target.Dir, target.User = r.Dir, cmp.Or(target.User, r.User)
		return operation(v.Guest, target)
	})
}
