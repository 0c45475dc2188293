package build

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/build/filetree"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/image/oci"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/recipe"
	"github.com/forkd/forkd/core/vm"
)

// plannedBuild is the part of a job that carries out a plan. Its stages take turns in the job's one session.
type plannedBuild struct {
	*plan.Plan
	job *job
	// bases are filed by the reference in the plan.
	bases  map[string]base
	stages map[*plan.Stage]*builtStage
	// received are the uploads that it has made itself.
	received []string
	// downloads has their ids by URL and checksum.
	downloads map[string]string
}

// base is what a stage begins with: an image, or an acquired snapshot.
type base struct {
	image    *oci.Image
	snapshot *snapshot.Manifest
}

type builtStage struct {
	// digest covers all that its files depend on, and keys has the part of each step.
	digest string
	keys   []string
	end    position
	// exports has, for each pattern that other stages take from it, the id of a tar of the matches.
	exports map[string]string
}

// makePlan returns a digest of all the plan's inputs. It fetches no layer.
func (j *job) makePlan(ctx context.Context) (string, error) {
	p := &plannedBuild{job: j, bases: map[string]base{plan.Scratch: {image: &oci.Image{}}}, stages: map[*plan.Stage]*builtStage{}, downloads: map[string]string{}}
	j.planned = p
	trees := map[string]*filetree.Tree{}
	inputs := plan.Inputs{Upload: func(id string) (_ *filetree.Tree, err error) {
		if trees[id] == nil {
			trees[id], err = j.tree(id)
		}
		return trees[id], err
	}}
	// What is wrong with the files is found before any registry is asked.
	rough, err := j.plan(inputs)
	if err != nil {
		return "", err
	} else if err := cmp.Or(j.checkCredentials(rough.Images()), j.checkPlan(rough)); err != nil {
		return "", err
	}
	inputs.Image = func(reference string) (plan.Config, error) { return p.openBase(ctx, reference) }
	if p.Plan, err = j.plan(inputs); err != nil {
		return "", err
	}
	for _, stage := range p.Stages() {
		if err := p.identify(stage); err != nil {
			return "", err
		}
	}
	if from := p.baseOf(p.Target).snapshot; from != nil {
		j.machine = vm.Machine{VCPUs: from.Machine.VCPUs, MemoryMiB: from.Machine.MemoryMiB, DiskMiB: from.Machine.DiskMiB, Image: from.Machine.Image}
		if j.machine, err = j.shape(j.machine); err != nil {
			return "", err
		}
	}
	if j.inherit(p.Target.Config); !p.StartsAtHome {
		j.inherited.Dir = cmp.Or(j.inherited.Dir, "/")
	}
	return digest(p.stages[p.Target].digest, p.Target.Config, p.Start, p.KeepsRecipe), nil
}

// plan is the frontend's, followed by the recipe's own commands, which run as root.
func (j *job) plan(inputs plan.Inputs) (*plan.Plan, error) {
	planned, err := j.Frontend.Plan(inputs)
	if err != nil {
		return nil, err
	}
	for _, step := range j.Steps {
		target, title := planned.Target, "run "+recipe.Abridge(step.Run)
		run := &plan.Run{Args: guest.Shell(step.Run), Env: target.Config.Env, Dir: cmp.Or(target.Config.WorkingDir, "/")}
		target.Steps = append(target.Steps, plan.Step{Title: title, Where: title, Run: run})
	}
	return planned, nil
}

func (j *job) tree(id string) (*filetree.Tree, error) {
	archive, err := j.upload(id)
	if err != nil {
		return nil, err
	}
	return filetree.FromTar(archive)
}

func (j *job) checkPlan(p *plan.Plan) error {
	if p.Services != nil && (j.Start != "" || j.Ready != "" || j.Entrypoint) {
		return errdefs.Invalid.Errorf("compose excludes start, ready and entrypoint: the stack is the snapshot's server")
	}
	count := 0
	for _, stage := range p.Stages() {
		count += len(stage.Steps)
		for _, step := range stage.Steps {
			if err := j.checkSecretsOf(step.Run); err != nil {
				return &plan.StepError{Step: step, Err: err}
			}
		}
	}
	if count > maxSteps {
		return errdefs.Invalid.Errorf("the build has %d steps, and the limit is %d", count, maxSteps)
	}
	return nil
}

func (p *plannedBuild) openBase(ctx context.Context, reference string) (config plan.Config, err error) {
	j, found := p.job, p.bases[reference]
	if found == (base{}) {
		if tag, isSnapshot := strings.CutPrefix(j.standInFor(reference), plan.SnapshotScheme); !isSnapshot {
			found.image, err = j.openImage(ctx, j.standInFor(reference))
		} else if err = j.ensureShipped(ctx, tag); err == nil {
			found.snapshot, err = j.service.catalog.Acquire(ctx, tag)
		}
		if err != nil {
			return config, err
		}
		p.bases[reference] = found
	}
	if found.image != nil {
		return found.image.Config, nil
	}
	_ = json.Unmarshal(found.snapshot.ImageConfig, &config) // a template's has none
	config.Env, config.WorkingDir, config.User = found.snapshot.Env, found.snapshot.Dir, found.snapshot.User
	return config, nil
}

func (p *plannedBuild) baseOf(stage *plan.Stage) base { return p.bases[stage.Root().Image] }

// keptBase returns the snapshot whose recipe the result has too, if there is one.
func (p *plannedBuild) keptBase() *snapshot.Manifest {
	if p == nil || !p.KeepsRecipe {
		return nil
	}
	return p.baseOf(p.Target).snapshot
}

func (p *plannedBuild) release(ctx context.Context) {
	if p == nil {
		return
	}
	for _, found := range p.bases {
		if found.snapshot != nil {
			p.job.service.catalog.Release(ctx, found.snapshot.Ref())
		}
	}
	p.job.service.Uploads.settle(p.job.owner, p.received...)
}

// identify needs the stages that this one stands on to have been identified.
func (p *plannedBuild) identify(stage *plan.Stage) error {
	built := &builtStage{exports: map[string]string{}}
	if from := p.baseOf(stage); stage.Parent != nil {
		built.digest = p.stages[stage.Parent].digest
	} else if from.snapshot != nil {
		built.digest = from.snapshot.ID
	} else {
		built.digest = from.image.ID
	}
	for _, step := range stage.Steps {
		inputs, isUnknown := []any{step.Run, step.Copy, step.Mkdir, step.Load}, step.Fresh
		if step.Load != nil {
			inputs = append(inputs, step.Load.Stage.Config)
		}
		for _, source := range step.Sources() {
			inputs = append(inputs, source.Pattern, source.URL, source.Checksum, source.Unpack)
			if isUnknown = isUnknown || (source.URL != "" && source.Checksum == ""); source.Stage != nil {
				inputs = append(inputs, p.stages[source.Stage].digest)
			}
			for _, file := range source.Files {
				sum, err := file.Digest()
				if inputs = append(inputs, sum); err != nil {
					return err
				}
			}
		}
		built.keys = append(built.keys, digest(inputs...))
		if built.digest = digest(built.digest, digest(inputs...)); isUnknown {
			built.digest = rand.Text()
		}
	}
	p.stages[stage] = built
	return nil
}

// buildStages leaves the session at the end of the target.
func (p *plannedBuild) buildStages(ctx context.Context) error {
	j, s := p.job, p.job.session
	blank, err := j.service.catalog.Images.EmptyImage(ctx)
	if err != nil {
		return err
	}
	for _, stage := range p.Stages() {
		if p.isLoadedAsItIs(stage) {
			continue
		}
		start, steps := position{machine: j.machine}, []cachedStep(nil)
		if from := p.baseOf(stage); stage.Parent != nil {
			start = p.stages[stage.Parent].end
		} else if from.snapshot != nil {
			start.head, start.machine.Image, start.machine.DiskMiB = from.snapshot, from.snapshot.Machine.Image, max(j.machine.DiskMiB, from.snapshot.Machine.DiskMiB)
		} else {
			start.machine.Image, steps = blank.Root, j.imageSteps(from.image, j.machine)
		}
		if kept := p.keptBase(); stage == p.Target && kept != nil {
			start.booted = j.runRecipeOf(kept)
		}
		for i, step := range stage.Steps {
			steps = append(steps, p.cachedStep(step, p.stages[stage].keys[i]))
		}
		if err := s.moveTo(ctx, start); err != nil {
			return err
		} else if err := j.doAll(ctx, recipe.Abridge(stage.Name), steps); err != nil {
			return err
		}
		// While its guest runs, an export needs no boot.
		if p.stages[stage].end = s.position(); s.vm != nil {
			if err := p.export(ctx, stage); err != nil {
				return err
			}
		}
	}
	s.remaking = true // a snapshot that no step has changed is booted all the same
	return nil
}

// isLoadedAsItIs is true of a service's image, which goes to Docker with no guest of its own.
func (p *plannedBuild) isLoadedAsItIs(stage *plan.Stage) bool {
	if len(stage.Steps) > 0 || stage.Parent != nil || p.baseOf(stage).image == nil || stage.Image == plan.Scratch {
		return false
	}
	return slices.ContainsFunc(p.Target.Steps, func(step plan.Step) bool { return step.Load != nil && step.Load.Stage == stage })
}

// export takes from a stage, once, all that any other wants of it.
func (p *plannedBuild) export(ctx context.Context, from *plan.Stage) error {
	j, s, built := p.job, p.job.session, p.stages[from]
	here := s.position()
	for _, stage := range p.Stages() {
		for _, step := range stage.Steps {
			for _, source := range step.Sources() {
				if source.Stage != from || built.exports[source.Pattern] != "" {
					continue
				}
				if err := s.moveTo(ctx, built.end); err != nil {
					return err
				} else if err := s.run(ctx, true); err != nil {
					return err
				}
				built.end = s.position()
				j.log.Line(fmt.Sprintf("reading %s from %s", recipe.Abridge(source.Pattern), recipe.Abridge(from.Name)))
				id, err := p.receive(func(w io.Writer) error { return s.vm.Guest.Export(ctx, source.Pattern, w) })
				if built.exports[source.Pattern] = id; err != nil {
					return &plan.StepError{Step: step, Err: err}
				}
			}
		}
	}
	return s.moveTo(ctx, here)
}

// receive returns the id of an upload that the job has open until its end.
func (p *plannedBuild) receive(write func(io.Writer) error) (string, error) {
	j := p.job
	id, err := j.receive(write)
	if err != nil {
		return "", err
	}
	p.received = append(p.received, id)
	return id, j.openUpload(id)
}
