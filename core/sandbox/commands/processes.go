package commands

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/tenant/idempotency"
)

const (
	processPrefix = "p-"
	lastSignal    = 64
)

// ProcessSpec is a command, or code, that runs on without its caller.
type ProcessSpec struct {
	Command
	// Code takes the place of the command, of which only Timeout then counts.
	Code      *string
	OpenStdin bool
	Terminal  *wire.Window
	// Note is kept with the process, and Title is what the history says in place of its code.
	Note  []byte
	Title string
}

// Process is the guest's description of one.
type Process struct {
	*wire.Process
	Epoch uint64
}

// ID is the same in every fork.
func (p Process) ID() string { return fmt.Sprintf("%s%016x", processPrefix, p.GetJob()) }

// ProcessRef names a process.
type ProcessRef struct {
	Sandbox, Process string
	// Epoch, if set, must still be the sandbox's.
	Epoch *uint64
}

func (spec ProcessSpec) check() error {
	if len(spec.Note) > wire.MaxNote {
		return errdefs.TooLarge.Errorf("a process's note is over the limit of %d bytes", wire.MaxNote)
	} else if spec.Session != "" && (spec.OpenStdin || spec.Terminal != nil) {
		return errSessionInput
	} else if spec.Code == nil {
		return spec.Command.check()
	}
	if len(spec.Args) > 0 || len(spec.Env) > 0 || spec.Dir != "" || spec.User != "" || spec.Service+spec.Session != "" || spec.OpenStdin || spec.Terminal != nil {
		return errdefs.Invalid.Errorf("code excludes args, env, cwd, user, service, session, stdin and pty")
	}
	return nil
}

// StartProcess returns once the process runs, or has failed to start.
func (svc *Service) StartProcess(ctx context.Context, id string, spec ProcessSpec) (started Process, err error) {
	if err := spec.check(); err != nil {
		return started, err
	}
	job := cmp.Or(uint64(idempotency.Of(ctx)), rand.Uint64()|1)
	err = svc.m.Visit(ctx, id, func(v sandbox.Visit) error {
		process := guest.Process{Command: spec.in(ctx, v.Record), OpenStdin: spec.OpenStdin, Terminal: spec.Terminal, Note: spec.Note}
		if spec.Terminal != nil && !slices.ContainsFunc(process.Command.Env, func(entry string) bool { return strings.HasPrefix(entry, "TERM=") }) {
			process.Command.Env = append(process.Command.Env, "TERM=xterm-256color")
		}
		entry := history.Entry{Kind: history.Exec, Text: spec.text(), Job: job, Process: true}
		if process.Command.Job = job; spec.Code != nil {
			process.Code = new(Code{Source: *spec.Code, Timeout: spec.Timeout}.in(ctx, v.Record))
			process.Code.Job, entry.Kind, entry.Text = job, history.Eval, cmp.Or(spec.Title, *spec.Code)
		}
		index, err := svc.history.Begin(ctx, v.Sandbox, entry)
		if err != nil {
			return err
		}
		started.Epoch = v.Record.Epoch
		if started.Process, err = v.Guest.StartProcess(ctx, process); err != nil && ctx.Err() == nil && !errors.Is(err, errdefs.Unavailable) {
			svc.history.Of(v.Sandbox).End(index, history.Outcome{Error: err.Error()})
		}
		return err
	})
	return started, err
}

// Processes lists those that run and the last that ended, the oldest first.
func (svc *Service) Processes(ctx context.Context, id string) (processes []Process, err error) {
	err = svc.m.Visit(ctx, id, func(v sandbox.Visit) error {
		processes, err = listProcesses(ctx, v.Guest, v.Record.Epoch)
		return err
	})
	return processes, err
}

// Peek is Processes for an onlooker, who must neither wake the sandbox nor keep it awake.
func (svc *Service) Peek(ctx context.Context, id string) ([]Process, error) {
	s, err := svc.m.Find(ctx, id)
	if err != nil {
		return nil, err
	}
	record, client := s.Record(), s.Guest()
	if client == nil {
		return nil, errdefs.Conflict.Errorf("sandbox %s is not running", id)
	}
	return listProcesses(ctx, client, record.Epoch)
}

func listProcesses(ctx context.Context, client *guest.Client, epoch uint64) (processes []Process, err error) {
	list, err := client.Processes(ctx)
	for _, process := range list {
		processes = append(processes, Process{process, epoch})
	}
	return processes, err
}

// visitProcess records the exit that call returns, if any.
func (svc *Service) visitProcess(ctx context.Context, ref ProcessRef, call func(client *guest.Client, job, epoch uint64) (*wire.Exit, error)) error {
	digits, prefixed := strings.CutPrefix(ref.Process, processPrefix)
	job, err := strconv.ParseUint(digits, 16, 64)
	if err != nil || !prefixed {
		return errdefs.NotFound.Errorf("process %.80q not found: an id looks like p-0123456789abcdef", ref.Process)
	}
	return svc.m.Visit(ctx, ref.Sandbox, func(v sandbox.Visit) error {
		if ref.Epoch != nil && *ref.Epoch != v.Record.Epoch {
			return errdefs.RolledBack.Errorf("sandbox %s was rolled back or restarted: its epoch is %d, not %d", ref.Sandbox, v.Record.Epoch, *ref.Epoch)
		}
		exit, err := call(v.Guest, job, v.Record.Epoch)
		log := svc.history.Of(v.Sandbox) // only those who ask about a process see its end
		if index, ended := log.Recent(job); exit != nil && index != 0 && !ended {
			log.End(index, history.OutcomeOf(exit, nil))
		}
		return err
	})
}

// Control acts on a process and describes it. With no action it only describes.
func (svc *Service) Control(ctx context.Context, ref ProcessRef, control *wire.Control) (process Process, err error) {
	err = svc.visitProcess(ctx, ref, func(client *guest.Client, job, epoch uint64) (_ *wire.Exit, err error) {
		control.Job, process.Epoch = job, epoch
		process.Process, err = client.Control(ctx, control)
		return process.GetExit(), err
	})
	return process, err
}

// Signal sends a signal, given by name or number.
func (svc *Service) Signal(ctx context.Context, ref ProcessRef, name string) error {
	number, err := strconv.Atoi(name)
	if err != nil {
		number = int(unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG")))
	}
	if number < 1 || number > lastSignal {
		return errdefs.Invalid.Errorf("signal: %.40q is neither a name such as TERM nor a number from 1 to %d", name, lastSignal)
	}
	_, err = svc.Control(ctx, ref, &wire.Control{Action: &wire.Control_Signal{Signal: int32(number)}})
	return err
}

// Feed returns once the process has taken the input, or takes no more.
func (svc *Service) Feed(ctx context.Context, ref ProcessRef, input guest.Input) (taken *wire.Taken, err error) {
	err = svc.visitProcess(ctx, ref, func(client *guest.Client, job, _ uint64) (_ *wire.Exit, err error) {
		taken, err = client.Feed(ctx, job, input)
		return nil, err
	})
	return taken, err
}

// Follow gives a process's output to a reader, and returns its end. If the sandbox is paused meanwhile, it waits.
func (svc *Service) Follow(ctx context.Context, ref ProcessRef, reader *guest.Reader) (exit *wire.Exit, err error) {
	err = svc.visitProcess(ctx, ref, func(client *guest.Client, job, _ uint64) (_ *wire.Exit, err error) {
		exit, err = client.Follow(ctx, job, reader)
		return exit, err
	})
	return exit, err
}
