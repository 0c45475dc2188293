package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/instance"
	"github.com/forkd/forkd/core/layer"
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
func (b *Builder) Build(ctx context.Context, recipe Recipe) (summary Summary, err error) {
	c, from := b.Catalog, &Manifest{AgentProtocol: wire.Version}
	if recipe.From != "" {
		if from, err = c.Take(recipe.From); err != nil {
			return Summary{}, err
		}
		defer c.Release(ctx, from.Hold())
	}
	machine, err := recipe.shape(from.Machine)
	if err != nil {
		return Summary{}, err
	}
	d, err := c.newDraft(ctx, Naming{Tag: recipe.Tag, Labels: recipe.Labels})
	if err != nil {
		return Summary{}, err
	}
	defer d.close(ctx, nil)

	manifest := from.rootCopy()
	manifest.Machine = machine
	var origin instance.Origin
	if machine == from.Machine {
		manifest = c.childOf(from)
		origin, err = c.Origin(ctx, from, false)
	} else {
		origin.DiskTemplate = filepath.Join(d.layerDir(), "template")
		err = b.prepareBoot(ctx, recipe, from, &manifest, origin.DiskTemplate)
		origin.Machine = manifest.Machine
	}
	if err != nil {
		return Summary{}, err
	}
	manifest.Env, manifest.Hypervisor = guest.MergeEnv(manifest.Env, recipe.Env), platformOf(c.Backends)
	if err := b.runAndCapture(ctx, origin, recipe, manifest.Env, d); err != nil {
		return Summary{}, err
	}
	id, err := d.addLayer(ctx, d.layerDir())
	if err != nil {
		return Summary{}, err
	}
	manifest.Layers = append(manifest.Layers, id)
	return d.publish(ctx, manifest)
}

// prepareBoot writes the disk to boot: a blank one, or that of a snapshot whose machine has another shape.
func (b *Builder) prepareBoot(ctx context.Context, recipe Recipe, from, manifest *Manifest, disk string) (err error) {
	if recipe.From == "" {
		if manifest.Env, err = b.gather(ctx, recipe, &manifest.Machine); err != nil {
			return err
		}
		return image.FormatDisk(ctx, disk, manifest.Machine.DiskMiB)
	}
	chain, err := b.Catalog.openChain(ctx, from.Layers)
	if err != nil {
		return err
	}
	if err := chain.Flatten(layer.Disk, disk); err != nil {
		return err
	}
	return os.Truncate(disk, manifest.Machine.DiskMiB<<20) // the agent grows the file system to fit
}

// runAndCapture fills the draft's state and layer folder.
func (b *Builder) runAndCapture(ctx context.Context, origin instance.Origin, recipe Recipe, env []string, d *draft) (err error) {
	head, err := b.Catalog.openChain(ctx, origin.Chain)
	if err != nil {
		return err
	}
	parent, err := b.Runner.Start(ctx, origin)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, parent.Destroy(ctx, errors.New("the build has ended"))) }()
	if err := errors.Join(os.RemoveAll(origin.DiskTemplate), prepare(ctx, parent, recipe, env, origin.Memory == nil)); err != nil {
		return err
	}
	capture, err := parent.Capture(ctx, instance.CaptureOptions{State: d.path(stateFile), Dir: d.layerDir(), Hold: true})
	if err == nil {
		_, err = capture.Finish(ctx, head)
	}
	return err
}

func prepare(ctx context.Context, parent *instance.Instance, recipe Recipe, env []string, booted bool) error {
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
	if booted {
		// Their outcome does not matter: an image need have neither a shell nor Python.
		var ignored tail
		_, runErr := run(rehearsedCommand, ignored.sink())
		_, evalErr := eval(rehearsedCode, ignored.sink())
		if err := errors.Join(runErr, evalErr, parent.Guest.Renew(ctx, identity)); err != nil {
			return err
		}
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
