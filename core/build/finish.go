package build

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/snapshot/recipe"
)

// rehearsalTimeout is for an image whose sh or python3 never returns.
const rehearsalTimeout = 5 * time.Minute

// A parent goes through the motions that its children will. What that reads
// from the disk is then shared by all, and not read again by each.
var (
	rehearsedCommand = []string{"sh", "-c", `bash -c 'ls / | cat' ; python3 -c pass`}
	rehearsedCode    = `(lambda m: (m @ m).sum() + np.arange(9).mean())(np.random.rand(64, 64)), repr(np.ones(2)), np.random.default_rng().random()`
)

func (j *job) stage() recipe.Stage {
	return recipe.Stage{Defaults: j.defaults, Warm: j.Warm, Start: j.Start, Ready: j.Ready, ReadyTimeout: j.ReadyTimeout}
}

// runner rehearses without looking at the outcomes: an image need have neither a shell nor Python.
func (j *job) runner(g *guest.Client) recipe.Runner {
	return recipe.Runner{Guest: g, Log: j.log, Rehearse: func(ctx context.Context, defaults recipe.Defaults) error {
		ignored := new(recipe.Output).Sink()
		_, runErr := g.Run(ctx, defaults.Command(rehearsedCommand, rehearsalTimeout), ignored)
		_, evalErr := g.Eval(ctx, defaults.Code(rehearsedCode, rehearsalTimeout), ignored)
		return errors.Join(runErr, evalErr, j.session.vm.Renew(ctx, parentIdentity))
	}}
}

// runBaseRecipe gives a guest that was booted from the base's disk what the base had in its memory.
func (j *job) runBaseRecipe(ctx context.Context, g *guest.Client) error {
	if j.from.Recipe.IsEmpty() {
		return nil
	} else if err := j.runner(g).Run(ctx, j.from.Recipe); err != nil {
		return fmt.Errorf("starting the template of %s: %w", j.From, err)
	}
	return nil
}

// finish is the work that is never cached on its own: what the snapshot's memory should hold.
func (j *job) finish(ctx context.Context, g *guest.Client) error {
	if j.defaults.User != j.inherited.User || (j.from == nil && j.defaults.User != "") {
		if _, err := findAccount(ctx, g, j.defaults.User); err != nil {
			return fmt.Errorf("the user %w", err)
		}
	}
	if err := j.explainFullDisk(j.makeWorkdir(ctx, g)); err != nil {
		return err
	}
	var previous *recipe.Defaults
	if j.from != nil && (!j.isResize() || !j.from.Recipe.IsEmpty()) {
		previous = &j.inherited
	}
	if err := j.runner(g).RunStage(ctx, previous, j.stage()); err != nil {
		return err
	}
	j.log.Line("saving")
	return nil
}
