package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/snapshot"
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
	stage := recipe.Stage{Defaults: j.defaults, Warm: j.Warm, Start: j.Start, Ready: j.Ready, ReadyTimeout: j.ReadyTimeout}
	if p := j.planned; p != nil && p.Services != nil {
		stage.Start, stage.Ready, stage.Services, stage.ReadyTimeout = p.Start, p.Ready, p.Services, cmp.Or(j.ReadyTimeout, stackTimeout)
	}
	if j.Entrypoint {
		stage.StartArgs, stage.ReadyArgs = slices.Concat(j.config.Entrypoint, j.config.Cmd), healthCheckOf(j.config)
	}
	return stage
}

// stackTimeout is long, since a Compose stack's own health checks say when to give up.
const stackTimeout = 30 * time.Minute

func healthCheckOf(config *plan.Config) []string {
	if config.Healthcheck == nil || len(config.Healthcheck.Test) < 2 {
		return nil
	} else if test := config.Healthcheck.Test; test[0] == "CMD" {
		return test[1:]
	} else if len(config.Shell) > 0 {
		return append(slices.Clone(config.Shell), test[1])
	}
	return []string{"/bin/sh", "-c", config.Healthcheck.Test[1]}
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

// runRecipeOf gives a guest that was booted from a base's disk what the base had in its memory.
func (j *job) runRecipeOf(base *snapshot.Manifest) work {
	return func(ctx context.Context, g *guest.Client) error {
		if base.Recipe.IsEmpty() {
			return nil
		} else if err := j.runner(g).Run(ctx, base.Recipe); err != nil {
			return fmt.Errorf("starting the template of %s: %w", base.Name(), err)
		}
		return nil
	}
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
	} else if kept := j.planned.keptBase(); kept != nil && !kept.Recipe.IsEmpty() {
		previous = &kept.Defaults
	}
	if err := j.runner(g).RunStage(ctx, previous, j.stage()); err != nil {
		return err
	}
	j.log.Line("saving")
	return nil
}
