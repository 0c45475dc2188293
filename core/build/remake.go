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
	"github.com/forkd/forkd/core/vm"
)

// Restorable returns, acquired, what to restore in place of an acquired snapshot. That is the snapshot itself, unless
// it was built with another VMM, CPU or agent, or is wanted at another size: then it is remade, once for all callers.
// wait is how long the remake may queue for capacity.
func (s *Service) Restorable(ctx context.Context, source *snapshot.Manifest, size snapshot.Size, wait time.Duration) (_ *snapshot.Manifest, err error) {
	machine, purpose := source.Machine, "for this host"
	if size != (snapshot.Size{}) {
		if machine, err = size.Of(machine); err != nil {
			return nil, err
		}
	}
	if machine != source.Machine {
		if purpose = "at another size"; !source.Remakeable {
			return nil, snapshot.ErrFixedSize
		}
	}
	if remade := s.acquireRemade(source, machine); remade != nil {
		return remade, nil
	}
	b, err := s.startRemake(source, machine, wait)
	if err == nil {
		_, err = b.Wait(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("remaking snapshot %s %s: %w", source.Name(), purpose, err)
	}
	return s.Restorable(ctx, source, size, wait)
}

func (s *Service) acquireRemade(source *snapshot.Manifest, machine vm.Machine) *snapshot.Manifest {
	if machine != source.Machine {
		return s.catalog.AcquireVariant(source, machine)
	}
	return s.catalog.AcquireLocal(source)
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
	_, err = s.startRemake(source, source.Machine, wait)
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
	local, err := s.Restorable(ctx, source, snapshot.Size{}, 0)
	if err != nil {
		added.Warning = err.Error()
		return added
	}
	s.catalog.Release(ctx, local.Ref())
	return s.catalog.Summarize(source)
}

// startRemake runs as the snapshot's owner. It takes no slot among the builds, since a spawn waits for it.
func (s *Service) startRemake(source *snapshot.Manifest, machine vm.Machine, wait time.Duration) (*Build, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := context.Cause(s.lifetime); err != nil {
		return nil, err
	}
	name, isVariant := source.ID, machine != source.Machine
	if isVariant {
		name = fmt.Sprint(name, machine)
	}
	if b := s.remakes[name]; b != nil && !b.hasEnded() {
		return b, nil
	}
	j := &job{service: s, owner: source.Owner, log: newLog(), from: source, machine: machine, wait: wait}
	// One that was built here is remade only after the host has changed, which must not lock its owner out.
	// One that a tenant has unpacked is that tenant's choice, and so is another size.
	if source.Inputs != "" && !isVariant {
		j.billing = snapshot.Free
	}
	s.catalog.Retain(source.Ref())
	b := s.launch(j, func(ctx context.Context) (Result, error) {
		defer j.release(ctx)
		return j.remake(ctx)
	})
	s.remakes[name] = b
	if key := tenant.Key(source.Owner, source.Tag); s.latest[key] == nil || s.latest[key].hasEnded() {
		s.latest[key] = b
	}
	return b, nil
}

func (j *job) remake(ctx context.Context) (result Result, err error) {
	catalog, source, began := j.service.catalog, j.from, time.Now()
	isVariant := j.machine != source.Machine
	if local := j.service.acquireRemade(source, j.machine); local != nil { // another remake has ended since the caller looked
		catalog.Release(ctx, local.Ref())
		return Result{Summary: catalog.Summarize(source)}, nil
	}
	slog.Info("remaking a snapshot", "snapshot", source.Name(), "made_on", source.Hypervisor.StateFormat, "at_another_size", isVariant)
	why := ", which was saved by an earlier forkd"
	if isVariant {
		why = fmt.Sprintf(" with %d vCPUs, %d MiB of memory and %d MiB of disk", j.machine.VCPUs, j.machine.MemoryMiB, j.machine.DiskMiB)
	} else if made := source.Hypervisor; !catalog.Platform().Restores(made) {
		why = fmt.Sprintf(", which was saved with %s on %s", made.StateFormat, made.CPU)
	}
	j.log.Line("remaking " + source.Name() + why)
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
	if j.session.setBase(j.machine, source); catalog.CanUpgradeAgent(source) {
		j.session.agentOf = nil
	}
	return j.admitted(ctx, func(ctx context.Context) (Result, error) {
		run := func(ctx context.Context, g *guest.Client) error { return j.runner(g).Run(ctx, source.Recipe) }
		_, err := j.session.finish(ctx, run, func(m *snapshot.Manifest) {
			if m.Ancestors = catalog.ChildOf(source).Ancestors; isVariant {
				m.VariantOf = source.ID
			} else {
				m.RemadeFrom = source.ID
			}
		})
		if err == nil {
			j.log.Line(fmt.Sprintf("remade %s in %s", source.Name(), time.Since(began).Round(100*time.Millisecond)))
		}
		return Result{Summary: catalog.Summarize(source)}, err
	})
}
