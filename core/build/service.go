// Package build makes snapshots from recipes: a base, steps that are cached as
// layers, and what to warm and start. A build belongs to the daemon, and not to its caller.
package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"runtime"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/build/template"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
)

const (
	// logLifetime is how long a build's log outlasts it.
	logLifetime = 10 * time.Minute
	// maxBuilds bounds one owner's that run or wait for a slot.
	maxBuilds    = 1000
	tidyInterval = time.Minute
)

// Options are what a Service works with.
type Options struct {
	Catalog  *snapshot.Catalog
	Launcher *vm.Launcher
	// Agent is the path of forkd-agent.
	Agent   string
	Store   *store.Store
	Tenants *tenant.Registry
	// UploadDir is the service's own.
	UploadDir string
	// UploadBytes is the size of the largest upload.
	UploadBytes     int64
	DebianMirror    string
	RegistryMirrors map[string]string
}

// Service runs the builds of a data directory.
type Service struct {
	Uploads *Uploads

	options   Options
	catalog   *snapshot.Catalog
	kept      *keptSteps
	busySteps keyed.Locks
	// slots bounds the builds that work at once. A tenant has one, since a build may last for hours.
	slots   *admission.FairSemaphore
	running sync.WaitGroup
	// working is shared by the builds, and held alone to remove what they might use.
	working  sync.RWMutex
	lifetime context.Context
	end      context.CancelCauseFunc

	mu sync.Mutex
	// latest has each tag's last build by tenant.Key, until its log expires.
	latest map[string]*Build
	// remakes has the last remake of each snapshot, by its id, and of each variant.
	remakes map[string]*Build
}

// Build is one build, running or ended.
type Build struct {
	Log *Log

	owner  string
	recipe Recipe
	cancel context.CancelCauseFunc
	// The rest is set before done is closed.
	done   chan struct{}
	ended  time.Time
	result Result
	err    error
}

// Result is what a build gave.
type Result struct {
	snapshot.Summary
	// Reused means that the tag was there already.
	Reused bool
}

// Open takes back the steps of failed builds, so it must come before the catalog's Sweep.
func Open(options Options) (*Service, error) {
	s := &Service{
		options: options, catalog: options.Catalog, latest: map[string]*Build{}, remakes: map[string]*Build{},
		slots: admission.NewFairSemaphore(max(2, runtime.GOMAXPROCS(0)/2), 1),
	}
	var err error
	if s.Uploads, err = openUploads(options.UploadDir, options.UploadBytes, options.Tenants); err != nil {
		return nil, err
	}
	if s.kept, err = openKeptSteps(options.Store, s.catalog); err != nil {
		return nil, err
	}
	s.lifetime, s.end = context.WithCancelCause(tenant.As(context.Background(), tenant.Admin))
	s.running.Go(s.tidy)
	options.Tenants.OnDelete(s.eraseTenant)
	return s, nil
}

// Close stops the builds. They keep their finished steps.
func (s *Service) Close() {
	s.mu.Lock()
	s.end(errdefs.Unavailable.Errorf("the daemon is stopping"))
	s.mu.Unlock()
	s.running.Wait()
}

func (s *Service) tidy() {
	for ticks := time.Tick(tidyInterval); ; {
		select {
		case <-s.lifetime.Done():
			return
		case now := <-ticks:
			s.Uploads.expire(now)
			s.kept.dropWhere(s.lifetime, func(step keptStep) bool { return now.After(step.Until) })
			s.mu.Lock()
			isOld := func(_ string, b *Build) bool { return b.hasEnded() && now.Sub(b.ended) > logLifetime }
			maps.DeleteFunc(s.latest, isOld)
			maps.DeleteFunc(s.remakes, isOld)
			s.mu.Unlock()
		}
	}
}

// Start refuses what it can tell is wrong, and begins the build. With Reuse, it joins a running build of the same recipe.
func (s *Service) Start(caller context.Context, request Request) (*Build, error) {
	if err := cmp.Or(request.checkRights(caller), request.check(), request.checkSecrets()); err != nil {
		return nil, err
	}
	owner := tenant.Caller(caller)
	key, lifetime := tenant.Key(owner, request.Tag), tenant.As(s.lifetime, owner)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := context.Cause(s.lifetime); err != nil {
		return nil, err
	}
	if b := s.latest[key]; b != nil && !b.hasEnded() && request.Reuse && !request.NoCache && b.recipe.digest() == request.digest() {
		s.Uploads.settle(owner, request.imageUploads()...)
		return b, nil
	}
	if s.countRunning(owner) >= maxBuilds {
		return nil, errdefs.Unavailable.Errorf("%d builds are running or waiting, which is the limit", maxBuilds)
	}
	j, err := s.newJob(lifetime, request)
	if err != nil {
		return nil, err
	}
	s.latest[key] = s.launch(j, func(ctx context.Context) (Result, error) {
		defer j.release(ctx)
		defer j.session.close(ctx)
		result, err := j.run(ctx)
		if err == nil {
			s.kept.drop(ctx, j.Tag)
			s.Uploads.settle(owner, j.imageUploads()...)
			s.unstock(result)
		}
		return result, err
	})
	return s.latest[key], nil
}

// launch runs a job as its owner. It needs mu.
func (s *Service) launch(j *job, run func(context.Context) (Result, error)) *Build {
	ctx, cancel := context.WithCancelCause(tenant.As(s.lifetime, j.owner))
	b := &Build{Log: j.log, owner: j.owner, recipe: j.Recipe, cancel: cancel, done: make(chan struct{})}
	s.running.Go(func() {
		defer cancel(nil)
		stopReporting := b.Log.reportProgress()
		s.working.RLock()
		result, err := run(ctx)
		s.working.RUnlock()
		stopReporting()
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		b.result, b.err, b.ended = result, err, time.Now()
		close(b.done)
		b.Log.close()
	})
	return b
}

func (s *Service) countRunning(owner string) (count int) {
	for _, b := range s.latest {
		if b.owner == owner && !b.hasEnded() {
			count++
		}
	}
	return count
}

func (b *Build) hasEnded() bool {
	select {
	case <-b.done:
		return true
	default:
		return false
	}
}

// Wait returns the build's outcome. If ctx ends first, the build carries on.
func (b *Build) Wait(ctx context.Context) (Result, error) {
	select {
	case <-b.done:
		return b.result, b.err
	case <-ctx.Done():
		return Result{}, context.Cause(ctx)
	}
}

// Latest returns a tag's last build, or the remake of the shared snapshot that it names.
func (s *Service) Latest(ctx context.Context, tag string) (*Build, error) {
	if err := label.CheckTag(tag); err != nil {
		return nil, err
	}
	visible, _ := s.catalog.Resolve(ctx, tag)
	s.mu.Lock()
	defer s.mu.Unlock()
	if b := cmp.Or(s.latest[tenant.Key(tenant.Caller(ctx), tag)], s.remakes[visible.Manifest.ID]); b != nil {
		return b, nil
	}
	return nil, errdefs.NotFound.Errorf("no build of %s is running, or has ended in the last %.0f minutes", tag, logLifetime.Minutes())
}

// Abandon stops a tag's build and drops the steps that a failed one left. It reports whether there was either.
func (s *Service) Abandon(ctx context.Context, tag string) (found bool) {
	if b, err := s.Latest(ctx, tag); err == nil && !b.hasEnded() && b.owner == tenant.Caller(ctx) {
		b.cancel(errdefs.Conflict.Errorf("the build was stopped, because snapshot %s was deleted", tag))
		<-b.done
		found = true
	}
	return s.kept.drop(ctx, tag) || found
}

// Ensure builds a template that comes with forkd, if tag names one and there is no such snapshot. Callers share one build.
// It is the administrator's and is shared, unless the administrator keeps a snapshot of that name private.
func (s *Service) Ensure(ctx context.Context, tag string) error {
	if !s.lacksShipped(ctx, tag) {
		return nil
	}
	shipped, err := template.Shipped(tag)
	if err != nil {
		return err
	}
	slog.Info("building a template on its first use", "tag", tag)
	builder, request := ctx, Request{Recipe: shippedRecipe(shipped), Reuse: true}
	if admin := tenant.As(ctx, tenant.Admin); !s.catalog.Has(admin, tag) {
		builder, request.shared = admin, new(true)
	}
	b, err := s.Start(builder, request)
	if err == nil {
		_, err = b.Wait(ctx)
	}
	if err != nil && !errors.Is(err, snapshot.ErrTagTaken) { // or another node was quicker
		return fmt.Errorf("building the template %s on its first use: %w", tag, err)
	}
	return nil
}

func (s *Service) lacksShipped(ctx context.Context, tag string) bool {
	return template.IsShipped(tag) && !s.catalog.Has(ctx, tag)
}
