package build

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/image/oci"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/recipe"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
)

// job is the work of one build.
type job struct {
	Request
	service *Service
	owner   string
	log     *Log
	session *session
	// uploads are opened at the start, so that they cannot expire in the middle.
	uploads map[string]*os.File

	// The base fills these in. from is acquired.
	from    *snapshot.Manifest
	image   *oci.Image
	planned *plannedBuild
	// config is the image's or the Dockerfile's, and otherwise nil.
	config  *plan.Config
	machine vm.Machine
	// inherited are the base's defaults, and defaults have the recipe's laid over them.
	inherited, defaults recipe.Defaults
	hasWorkdir          bool

	// wait is how long its VM may queue for capacity. With Free billing, only the growth of its disk counts against a quota.
	wait    time.Duration
	billing snapshot.Billing
}

// newJob does all that can be refused at once, and reserves the tag.
func (s *Service) newJob(ctx context.Context, request Request) (_ *job, err error) {
	j := &job{Request: request, service: s, owner: tenant.Caller(ctx), log: newLog(), uploads: map[string]*os.File{}}
	defer func() {
		if err != nil {
			j.release(ctx)
		}
	}()
	if !s.lacksShipped(ctx, j.From) {
		if err := j.acquireBase(ctx); err != nil {
			return nil, err
		}
	}
	if err := checkRootFS(j.RootFS); err != nil {
		return nil, err
	}
	for _, id := range j.Recipe.uploads() {
		if err := j.openUpload(id); err != nil {
			return nil, err
		}
	}
	if present := s.catalog.Peek(ctx, j.Tag); present != nil && j.Reuse && present.Inputs == "" {
		return nil, errdefs.Conflict.Errorf("snapshot %s already exists, and no build can make it again: delete it first, or choose another tag", j.Tag)
	}
	if err := j.openSession(ctx, snapshot.Naming{Tag: j.Tag, Labels: j.Labels, Replace: j.Reuse, Shared: j.shared}); err != nil {
		return nil, err
	}
	return j, nil
}

func (j *job) openUpload(id string) (err error) {
	if j.uploads[id] == nil {
		j.uploads[id], err = j.service.Uploads.open(j.owner, id)
	}
	return err
}

func (j *job) upload(id string) (*io.SectionReader, error) {
	info, err := j.uploads[id].Stat()
	if err != nil {
		return nil, err
	}
	return io.NewSectionReader(j.uploads[id], 0, info.Size()), nil
}

func (j *job) release(ctx context.Context) {
	if j.from != nil {
		j.service.catalog.Release(ctx, j.from.Ref())
	}
	j.planned.release(ctx)
	for _, file := range j.uploads {
		_ = file.Close()
	}
}

func (j *job) run(ctx context.Context) (Result, error) {
	began := time.Now()
	inputs, err := j.identify(ctx)
	if err != nil {
		return Result{}, err
	}
	if present := j.service.catalog.Peek(ctx, j.Tag); present != nil && present.Inputs == inputs && len(present.Recipe.Stages) > 0 && !j.NoCache {
		if summary := j.service.Localize(ctx, j.service.catalog.Summarize(present)); summary.Unusable == nil && !summary.Stale {
			j.log.Line(j.Tag + " is up to date")
			return Result{Summary: summary, Reused: true}, nil
		}
	}
	if !j.service.slots.IsOpen(j.owner) {
		j.log.Line("waiting for other builds")
	}
	done, err := j.service.slots.Acquire(ctx, j.owner)
	if err != nil {
		return Result{}, err
	}
	defer done()
	if err := j.setBase(ctx); err != nil {
		return Result{}, err
	}
	return j.admitted(ctx, func(ctx context.Context) (Result, error) { return j.construct(ctx, inputs, began) })
}

func (j *job) construct(ctx context.Context, inputs string, began time.Time) (Result, error) {
	if j.isResize() {
		j.session.booted = j.runRecipeOf(j.from)
		if !j.from.Recipe.Complete {
			j.session.warn(j.From + ": " + snapshot.RecipeUnknown)
		}
	}
	var err error
	if j.planned != nil {
		err = j.planned.buildStages(ctx)
	} else {
		err = j.doAll(ctx, "", j.steps())
	}
	if err != nil {
		return Result{}, err
	}
	summary, err := j.session.finish(ctx, j.finish, func(m *snapshot.Manifest) { j.describe(m, inputs) })
	if err == nil {
		j.log.Line(fmt.Sprintf("built %s in %s", j.Tag, time.Since(began).Round(100*time.Millisecond)))
	}
	return Result{Summary: summary}, err
}

// doAll does a stage's steps. A build that has one stage leaves it unnamed.
func (j *job) doAll(ctx context.Context, stage string, steps []cachedStep) error {
	total, number := len(steps), 0
	for _, step := range steps {
		if step.title == "" {
			total--
		}
	}
	for _, step := range steps {
		if step.title != "" {
			number++
			step.title = fmt.Sprintf("[%s] %s", strings.TrimSpace(fmt.Sprintf("%s %d/%d", stage, number, total)), step.title)
		}
		if err := j.do(ctx, stage, step); err != nil {
			return err
		}
	}
	return nil
}

// do finds a step in the cache, or does it and caches it. Builds that come to one step together do it once.
func (j *job) do(ctx context.Context, stage string, step cachedStep) error {
	announce := func(note string) {
		if step.title != "" {
			j.log.Line(step.title + note)
		}
	}
	if step.identify != nil {
		content, err := step.identify(ctx)
		if step.key += content; err != nil {
			return err
		}
	}
	key, work := j.session.keyOf(j.owner, step), step.work
	unlock, err := j.service.busySteps.Lock(ctx, key)
	if err != nil {
		return err
	}
	defer unlock()
	if step.isContent || (!j.NoCache && !step.fresh) {
		if found := j.service.catalog.AcquireStep(key); found != nil {
			j.session.advance(found)
			announce(" (cached)")
			return j.session.stop(ctx)
		}
	}
	if step.prepare != nil {
		if err := step.prepare(ctx); err != nil {
			return err
		}
	}
	step.work = func(ctx context.Context, g *guest.Client) error {
		announce("")
		return j.explainFullDisk(work(ctx, g))
	}
	if err := j.session.do(ctx, key, step); err != nil {
		return err
	}
	return j.service.kept.keep(ctx, j.Tag, stage, j.session.head.ID)
}

// errGuestFull tells the guest's disk from the host's.
var errGuestFull = errors.New("it does not fit")

func (j *job) explainFullDisk(err error) error {
	if errors.Is(err, errGuestFull) {
		return errdefs.Invalid.Errorf("%w on the guest's disk of %d MiB: give it a larger one (disk_mib)", err, j.machine.DiskMiB)
	}
	return err
}
