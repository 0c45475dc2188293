package build

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/forkd/forkd/core/build/filetree"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/image/oci"
	"github.com/forkd/forkd/core/snapshot/recipe"
)

// cachedStep needs the stages that the step reads to have been built.
func (p *plannedBuild) cachedStep(step plan.Step, key string) cachedStep {
	failed := func(err error) error {
		if err == nil || errors.As(err, new(*plan.StepError)) {
			return err
		}
		return &plan.StepError{Step: step, Err: err}
	}
	cached := cachedStep{title: recipe.Abridge(step.Title), key: key, diskOnly: true, fresh: step.Fresh}
	var others []*plan.Stage
	for _, source := range step.Sources() {
		if source.Stage != nil && !p.isLoadedAsItIs(source.Stage) && !slices.Contains(others, source.Stage) {
			if others = append(others, source.Stage); p.stages[source.Stage].end.head != nil {
				cached.otherSteps = append(cached.otherSteps, p.stages[source.Stage].end.head.ID)
			}
		}
		if source.URL != "" && source.Checksum == "" {
			cached.identify = func(ctx context.Context) (string, error) {
				contents, err := p.identifyDownloads(ctx, step.Copy)
				return contents, failed(err)
			}
		}
	}
	cached.prepare = func(ctx context.Context) (err error) {
		for _, other := range others {
			if err == nil {
				err = p.export(ctx, other)
			}
		}
		return failed(err)
	}
	cached.work = func(ctx context.Context, g *guest.Client) error { return failed(p.work(ctx, g, step)) }
	return cached
}

func (p *plannedBuild) work(ctx context.Context, g *guest.Client, step plan.Step) error {
	switch {
	case step.Run != nil:
		return p.run(ctx, g, step)
	case step.Copy != nil:
		return p.copy(ctx, g, *step.Copy)
	case step.Load != nil:
		return p.load(ctx, g, *step.Load)
	}
	owner, err := findOwner(ctx, g, step.Mkdir.Owner)
	if err != nil {
		return err
	}
	return makeDirs(ctx, g, step.Mkdir.Path, owner)
}

// filesOf needs the source's stage to have been exported.
func (p *plannedBuild) filesOf(ctx context.Context, g *guest.Client, source plan.Source) ([]filetree.File, error) {
	id, pattern := "", source.Pattern
	var err error
	switch {
	case source.URL != "":
		id, err = p.download(ctx, g, source)
		pattern = "*"
	case source.Stage != nil:
		id = p.stages[source.Stage].exports[pattern]
	default:
		return source.Files, nil
	}
	if err != nil {
		return nil, err
	}
	tree, err := p.job.tree(id)
	if err != nil {
		return nil, err
	}
	if _, found := tree.Find(pattern); !found && !filetree.IsGlob(pattern) {
		return nil, errdefs.Invalid.Errorf("%.200q is not found in %s", pattern, source.Stage.Name)
	}
	return tree.Glob(pattern)
}

// load gives a stage that was built here to Docker as one layer.
func (p *plannedBuild) load(ctx context.Context, g *guest.Client, load plan.Load) error {
	j, image := p.job, p.baseOf(load.Stage).image
	if p.isLoadedAsItIs(load.Stage) {
		var err error
		if image, err = image.WithConfig(load.Stage.Config); err != nil {
			return err
		}
	} else {
		id := p.stages[load.Stage].exports["/"]
		root, err := j.upload(id)
		if err == nil {
			image, err = oci.FromRoot(root, id, load.Stage.Config)
		}
		if err != nil {
			return err
		}
	}
	return pipe(func(w io.Writer) error { return image.Save(j.log.counting(w), load.Name) }, func(saved io.Reader) error {
		output := &recipe.Output{Log: j.log}
		exit, err := g.Run(ctx, guest.Command{Args: []string{"docker", "load", "--quiet"}, Stdin: saved, Timeout: recipe.StepTimeout}, output.Sink())
		return output.Verdict(fmt.Sprintf("loading the image %.200s", load.Name), exit, err)
	})
}
