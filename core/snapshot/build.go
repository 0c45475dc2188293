package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/instance"
)

const (
	parentHostname = "forkd"
	stepTimeout    = time.Hour
	// settleTime lets the guest's kernel finish the work that it has put off, or every child would do it.
	settleTime = 500 * time.Millisecond
	// reportedOutput is how much of a failed step's output its error quotes.
	reportedOutput = 2000
)

// A parent goes through the motions that its children will. What that reads
// from the disk is then shared by all, and not read again by each.
var (
	rehearsedCommand = []string{"sh", "-c", `bash -c 'ls / | cat' ; python3 -c pass`}
	rehearsedCode    = `(lambda m: (m @ m).sum() + np.arange(9).mean())(np.random.rand(64, 64)), repr(np.ones(2)), np.random.default_rng().random()`
)

// Builder boots parents and saves them.
type Builder struct {
	Catalog *Catalog
	Runner  *instance.Runner
	// Agent is the path of forkd-agent.
	Agent string
}

// Build makes a snapshot. On failure nothing of it is left.
func (b *Builder) Build(ctx context.Context, recipe Recipe) (Summary, error) {
	machine, err := recipe.shape()
	if err != nil {
		return Summary{}, err
	}
	d, err := b.Catalog.newDraft(ctx, recipe.Tag)
	if err != nil {
		return Summary{}, err
	}
	defer d.close(ctx)
	env, err := b.gather(ctx, recipe, &machine)
	if err != nil {
		return Summary{}, err
	}
	parent, err := b.boot(ctx, machine, d.path("blank"))
	if err != nil {
		return Summary{}, err
	}
	if err = prepare(ctx, parent, recipe, env); err == nil {
		err = parent.Freeze(ctx, d.path(stateFile), d.layerDir())
	}
	if err := errors.Join(err, parent.Destroy(ctx, errors.New("the build has ended"))); err != nil {
		return Summary{}, err
	}
	return d.commit(ctx, Manifest{Machine: machine, Env: env, AgentProtocol: wire.Version})
}

func (b *Builder) boot(ctx context.Context, machine instance.Machine, blankDisk string) (*instance.Instance, error) {
	if err := image.FormatDisk(ctx, blankDisk, machine.DiskMiB); err != nil {
		return nil, err
	}
	defer os.Remove(blankDisk)
	return b.Runner.Start(ctx, instance.Origin{Machine: machine, DiskTemplate: blankDisk})
}

func prepare(ctx context.Context, parent *instance.Instance, recipe Recipe, env []string) error {
	identity := guest.Identity{Hostname: parentHostname, Reseed: true}
	if err := parent.Open(ctx, identity); err != nil {
		return err
	}
	run := func(args []string, sink guest.Sink) (*wire.Exit, error) {
		return parent.Guest.Run(ctx, guest.Command{Args: args, Env: env, Timeout: stepTimeout}, sink)
	}
	eval := func(code string, sink guest.Sink) (*wire.Exit, error) {
		return parent.Guest.Eval(ctx, guest.Code{Source: code, Env: env, Timeout: stepTimeout}, sink)
	}
	for _, command := range recipe.Run {
		var output tail
		exit, err := run(guest.Shell(command), output.sink())
		if err := output.verdict(fmt.Sprintf("the command %.200q", command), exit, err); err != nil {
			return err
		}
	}
	// Their outcome does not matter: an image need have neither a shell nor Python.
	var ignored tail
	_, runErr := run(rehearsedCommand, ignored.sink())
	_, evalErr := eval(rehearsedCode, ignored.sink())
	if err := errors.Join(runErr, evalErr, parent.Guest.Renew(ctx, identity)); err != nil {
		return err
	}
	var output tail
	exit, err := eval(recipe.Warm, output.sink())
	if recipe.Warm != "" {
		err = output.verdict("the code in warm", exit, err)
	}
	if err != nil {
		return err
	}
	if err := parent.Guest.Sync(ctx); err != nil {
		return err
	}
	time.Sleep(settleTime)
	return nil
}

// tail keeps the end of a step's output.
type tail []byte

func (t *tail) sink() guest.Sink {
	return guest.Sink{Write: func(stream wire.Stream, data []byte) {
		if stream != wire.Stream_STREAM_ERROR { // the traceback repeats it
			*t = append(*t, data...)
			*t = (*t)[max(0, len(*t)-reportedOutput):]
		}
	}}
}

func (t *tail) verdict(step string, exit *wire.Exit, err error) error {
	switch {
	case err != nil:
		return err
	case exit.GetTimedOut():
		return errdefs.Invalid.Errorf("%s took more than %s:\n%s", step, stepTimeout, *t)
	case exit.GetCode() != 0:
		return errdefs.Invalid.Errorf("%s failed with status %d:\n%s%s", step, exit.GetCode(), *t, exit.GetFailure())
	}
	return nil
}
