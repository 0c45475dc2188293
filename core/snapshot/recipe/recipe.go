// Package recipe turns a freshly booted disk into a running template: it runs
// the code in warm, starts the server, and waits until that is ready.
package recipe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/forkd/forkd/core/guest"
)

// setupTimeout is for an image whose sh or python3 never returns.
const setupTimeout = 5 * time.Minute

// Defaults are what a snapshot's commands start with.
type Defaults struct {
	// Env is as NAME=value.
	Env  []string `json:"env"`
	Dir  string   `json:"dir,omitempty"`
	User string   `json:"user,omitempty"`
}

// Stage is what one build has done to a guest's memory.
type Stage struct {
	Defaults
	// Warm is Python. Start and Ready are shell commands.
	Warm         string        `json:"warm,omitempty"`
	Start        string        `json:"start,omitempty"`
	Ready        string        `json:"ready,omitempty"`
	ReadyTimeout time.Duration `json:"ready_timeout_ns,omitempty"`
	// StartArgs and ReadyArgs take the place of Start and Ready, and need no shell.
	StartArgs []string `json:"start_args,omitempty"`
	ReadyArgs []string `json:"ready_args,omitempty"`
	// Services are those of the Compose stack that Start brings up.
	Services []string `json:"services,omitempty"`
}

func (s Stage) isEmpty() bool { return s.Warm == "" && s.start() == nil && s.ready() == nil }

func (s Stage) start() []string { return commandOf(s.Start, s.StartArgs) }
func (s Stage) ready() []string { return commandOf(s.Ready, s.ReadyArgs) }

func commandOf(line string, args []string) []string {
	if line != "" {
		return guest.Shell(line)
	} else if len(args) == 0 {
		return nil
	}
	return args
}

// Recipe is what all the builds behind a snapshot have done to its memory.
type Recipe struct {
	// Stages has one for each build, the base first.
	Stages []Stage `json:"stages,omitempty"`
	// Complete is false if the first builds did not record their stages.
	Complete bool `json:"complete,omitempty"`
}

// With returns the recipe of a build on top of this one.
func (r Recipe) With(stage Stage) Recipe {
	r.Stages = append(slices.Clip(r.Stages), stage)
	return r
}

// IsEmpty reports whether a booted guest lacks nothing that the recipe could give it.
func (r Recipe) IsEmpty() bool {
	return !slices.ContainsFunc(r.Stages, func(s Stage) bool { return !s.isEmpty() })
}

// Services returns those of its Compose stacks.
func (r Recipe) Services() (names []string) {
	for _, s := range r.Stages {
		names = append(names, s.Services...)
	}
	return names
}

// Check refuses text that a guest could not be sent.
func (r Recipe) Check() (err error) {
	for _, s := range r.Stages {
		err = errors.Join(err, guest.CheckText("the recipe", slices.Concat([]string{s.Dir, s.User, s.Start, s.Ready}, s.Env, s.StartArgs, s.ReadyArgs, s.Services)...))
	}
	return err
}

// Log is told what is being done, and what the guest prints.
type Log interface {
	Line(text string)
	Write(output []byte)
}

// Runner runs stages in one guest.
type Runner struct {
	Guest *guest.Client
	// Log may be nil.
	Log Log
	// Rehearse, if set, is called before a stage that gets a new interpreter.
	Rehearse func(context.Context, Defaults) error
}

// Run runs all the stages in a guest that has just booted.
func (r Runner) Run(ctx context.Context, recipe Recipe) error {
	var previous *Defaults
	var launches bool
	for i, stage := range recipe.Stages {
		// A server that a build step left running does not come back, so there is little to wait for.
		if launches = launches || stage.Warm != "" || stage.start() != nil; !launches {
			stage.ReadyTimeout = min(cmp.Or(stage.ReadyTimeout, defaultReadyTimeout), orphanReadyTimeout)
		}
		if previous == nil && stage.isEmpty() && i < len(recipe.Stages)-1 {
			continue // its interpreter might only be replaced
		}
		if err := r.RunStage(ctx, previous, stage); err != nil {
			return err
		}
		previous = &stage.Defaults
	}
	return nil
}

// RunStage runs one stage. previous is what the guest's interpreter was started with, or nil if it has none.
func (r Runner) RunStage(ctx context.Context, previous *Defaults, stage Stage) error {
	if err := r.moveInterpreter(ctx, previous, stage.Defaults); err != nil {
		return err
	}
	if err := r.warm(ctx, stage); err != nil {
		return err
	}
	if err := r.serve(ctx, stage); err != nil {
		return err
	}
	for _, service := range stage.Services { // the agent then knows their containers, in every child too
		_, _ = r.Guest.Stat(ctx, guest.Path{Name: "/", Service: service}, false)
	}
	return nil
}

// Command returns a command that has the defaults.
func (d Defaults) Command(args []string, timeout time.Duration) guest.Command {
	return guest.Command{Args: args, Env: d.Env, Dir: d.Dir, User: d.User, Timeout: timeout}
}

// Code returns code that has the defaults.
func (d Defaults) Code(source string, timeout time.Duration) guest.Code {
	return guest.Code{Source: source, Env: d.Env, Dir: d.Dir, User: d.User, Timeout: timeout}
}

// moveInterpreter brings the one that was inherited to the new defaults. Another user needs a new one.
func (r Runner) moveInterpreter(ctx context.Context, previous *Defaults, next Defaults) error {
	if previous != nil && previous.User == next.User {
		// With no code, the agent replaces an interpreter that PATH no longer leads to.
		if err := r.tryEval(ctx, next, ""); err != nil || previous.Dir == next.Dir {
			return err
		}
		return r.tryEval(ctx, next, fmt.Sprintf("__import__('os').chdir(bytes.fromhex('%x'))", next.Dir))
	}
	if previous != nil {
		if err := r.tryEval(ctx, next, "__import__('os')._exit(0)"); err != nil {
			return err
		}
	}
	if r.Rehearse == nil {
		return nil
	}
	return r.Rehearse(ctx, next)
}

// tryEval ignores the outcome, since an image need not have Python.
func (r Runner) tryEval(ctx context.Context, defaults Defaults, source string) error {
	_, err := r.Guest.Eval(ctx, defaults.Code(source, setupTimeout), new(Output).Sink())
	return err
}

// warm starts the interpreter even with nothing to run in it, if the image has one.
func (r Runner) warm(ctx context.Context, stage Stage) error {
	if stage.Warm == "" {
		return r.tryEval(ctx, stage.Defaults, "")
	}
	r.announce("warm", stage.Warm)
	output := &Output{Log: r.Log}
	exit, err := r.Guest.Eval(ctx, stage.Code(stage.Warm, StepTimeout), output.Sink())
	return output.Verdict("the code in warm", exit, err)
}

func (r Runner) announce(key, text string) {
	if r.Log != nil {
		r.Log.Line(key + " " + Abridge(text))
	}
}
