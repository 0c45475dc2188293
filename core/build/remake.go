package build

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
)

// Restorable returns, acquired, what to restore in place of an acquired snapshot. That is the snapshot itself, unless
// it was built with another VMM, CPU or agent: then it is remade for this host, once for all callers.
// wait is how long the remake may queue for capacity.
func (s *Service) Restorable(ctx context.Context, source *snapshot.Manifest, wait time.Duration) (*snapshot.Manifest, error) {
	if local := s.catalog.AcquireLocal(source); local != nil {
		return local, nil
	}
	b, err := s.startRemake(source, wait)
	if err == nil {
		_, err = b.Wait(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("remaking snapshot %s for this host: %w", source.Name(), err)
	}
	return s.Restorable(ctx, source, wait)
}

// RemakeInBackground starts the remake of a tag that needs one, and reports whether it runs.
func (s *Service) RemakeInBackground(ctx context.Context, tag string, wait time.Duration) bool {
	source, err := s.catalog.Acquire(ctx, tag)
	if err != nil {
		return false
	}
	defer s.catalog.Release(ctx, source.Ref())
	if !s.catalog.IsStale(source) {
		return false
	}
	_, err = s.startRemake(source, wait)
	return err == nil
}

// Localize remakes a snapshot that has just been unpacked or pulled, if it needs that. After a failure the next spawn tries again.
func (s *Service) Localize(ctx context.Context, added snapshot.Summary) snapshot.Summary {
	if !added.Stale {
		return added
	}
	source, err := s.catalog.AcquireID(added.Manifest.ID)
	if err != nil {
		return added // it was deleted meanwhile
	}
	defer s.catalog.Release(ctx, source.Ref())
	local, err := s.Restorable(ctx, source, 0)
	if err != nil {
		added.Warning = err.Error()
		return added
	}
	s.catalog.Release(ctx, local.Ref())
	return s.catalog.Summarize(source)
}

// startRemake runs as the snapshot's owner. It takes no slot among the builds, since a spawn waits for it.
func (s *Service) startRemake(source *snapshot.Manifest, wait time.Duration) (*Build, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := context.Cause(s.lifetime); err != nil {
		return nil, err
	}
	if b := s.remakes[source.ID]; b != nil && !b.hasEnded() {
		return b, nil
	}
	j := &job{service: s, owner: source.Owner, log: newLog(), from: source, machine: source.Machine, wait: wait}
	// One that was built here is remade only after the host has changed, which must not lock its owner out.
	// One that a tenant has unpacked is that tenant's choice.
	if source.Inputs != "" {
		j.billing = snapshot.Free
	}
	s.catalog.Retain(source.Ref())
	b := s.launch(j, func(ctx context.Context) (Result, error) {
		defer j.release(ctx)
		return j.remake(ctx)
	})
	s.remakes[source.ID] = b
	if key := tenant.Key(source.Owner, source.Tag); s.latest[key] == nil || s.latest[key].hasEnded() {
		s.latest[key] = b
	}
	return b, nil
}

func (j *job) remake(ctx context.Context) (result Result, err error) {
	catalog, source, began := j.service.catalog, j.from, time.Now()
	if local := catalog.AcquireLocal(source); local != nil { // another remake has ended since the caller looked
		catalog.Release(ctx, local.Ref())
		return Result{Summary: catalog.Summarize(source)}, nil
	}
	slog.Info("remaking a snapshot for this host", "snapshot", source.Name(), "made_on", source.Hypervisor.StateFormat)
	why := "by an earlier forkd"
	if made := source.Hypervisor; !catalog.Platform().Restores(made) {
		why = fmt.Sprintf("with %s on %s", made.StateFormat, made.CPU)
	}
	j.log.Line(fmt.Sprintf("remaking %s, which was saved %s", source.Name(), why))
	if catalog.CanUpgradeAgent(source) {
		kernel, err := catalog.Images.Kernel()
		if err == nil {
			j.machine.Initramfs, err = catalog.Images.Initramfs(ctx, kernel, j.service.options.Agent, image.GuestModules)
		}
		if err != nil {
			return result, err
		}
		j.machine.Kernel = kernel.ELF
	}
	if err := j.openSession(ctx, snapshot.Naming{}); err != nil {
		return result, err
	}
	defer j.session.close(ctx)
	j.session.remaking = true
	j.session.setBase(j.machine, source)
	return j.admitted(ctx, func(ctx context.Context) (Result, error) {
		run := func(ctx context.Context, g *guest.Client) error { return j.runner(g).Run(ctx, source.Recipe) }
		_, err := j.session.finish(ctx, run, func(m *snapshot.Manifest) {
			m.RemadeFrom, m.Ancestors, m.Brought = source.ID, catalog.ChildOf(source).Ancestors, source.Brought
			m.Defaults, m.Recipe = source.Defaults, source.Recipe
		})
		if err == nil {
			j.log.Line(fmt.Sprintf("remade %s in %s", source.Name(), time.Since(began).Round(100*time.Millisecond)))
		}
		return Result{Summary: catalog.Summarize(source)}, err
	})
}
