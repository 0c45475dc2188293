package sandbox

import (
	"context"
	"errors"
	"runtime"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/host"
	"github.com/forkd/forkd/core/ident"
	"github.com/forkd/forkd/core/instance"
	"github.com/forkd/forkd/core/label"
)

// Spec says what to spawn.
type Spec struct {
	Tag    string
	Count  int
	Env    map[string]string
	Labels map[string]string
	// Reseed gives the warm interpreter's generators new seeds.
	Reseed bool
	// Cold boots from the snapshot's disk, and restores nothing.
	Cold bool
	// MemoryLimitMiB is 0 for none.
	MemoryLimitMiB int64
}

func (m *Manager) check(spec Spec) error {
	if limit := m.parts.Limits.Children; spec.Count < 1 || spec.Count > limit {
		return errdefs.Invalid.Errorf("n is %d, and must be from 1 to %d (limits.children)", spec.Count, limit)
	}
	if spec.MemoryLimitMiB != 0 {
		return errdefs.Unsupported.Errorf("memory_limit_mib cannot be enforced by this version of forkd: leave it out, " +
			"or build a snapshot with a smaller memory_mib")
	}
	return errors.Join(guest.CheckEnv(spec.Env), label.Check(spec.Labels))
}

// Spawn starts children of a snapshot in parallel. It returns when all are ready, or with an error and none.
func (m *Manager) Spawn(ctx context.Context, spec Spec) ([]Status, error) {
	if err := m.check(spec); err != nil {
		return nil, err
	}
	manifest, err := m.parts.Snapshots.Hold(spec.Tag)
	if err != nil {
		return nil, err
	}
	defer m.parts.Snapshots.Release(ctx, manifest.ID)
	admitted, err := m.admit(spec.Count)
	if err != nil {
		return nil, err
	}
	defer admitted()
	origin, err := m.parts.Snapshots.Origin(ctx, manifest, spec.Cold)
	if err != nil {
		return nil, err
	}

	records := make([]Record, spec.Count)
	env := guest.MergeEnv(manifest.Env, spec.Env)
	for i := range records {
		records[i] = Record{
			ID: ident.New("sb"), State: Running, CreatedAt: time.Now().UTC(),
			Snapshot: manifest.ID, SnapshotTag: spec.Tag, Env: env, Labels: spec.Labels, Reseed: spec.Reseed,
			Hypervisor: m.parts.Backends.Hypervisor.Name, Isolation: m.parts.Backends.Isolation(),
		}
	}
	instances, err := m.startAll(ctx, origin, records)
	if err != nil {
		return nil, err
	}
	statuses := make([]Status, len(records))
	for i, record := range records {
		_, _ = m.parts.Snapshots.HoldID(manifest.ID) // cannot fail while this call holds it
		statuses[i] = m.add(record, instances[i]).status()
	}
	return statuses, nil
}

// startAll gives each record an instance, and stores them in one transaction.
func (m *Manager) startAll(ctx context.Context, origin instance.Origin, records []Record) ([]*instance.Instance, error) {
	instances := make([]*instance.Instance, len(records))
	group, starting := errgroup.WithContext(ctx)
	// A start is mostly CPU. More at once would only make each guest's clock arrive later.
	group.SetLimit(2 * runtime.GOMAXPROCS(0))
	for i := range records {
		group.Go(func() (err error) {
			if starting.Err() != nil {
				return context.Cause(starting)
			}
			if instances[i], err = m.parts.Runner.Start(starting, origin); err != nil {
				return err
			}
			records[i].Instance = instances[i].ID
			return instances[i].Open(starting, guest.Identity{Hostname: records[i].ID, Reseed: records[i].Reseed})
		})
	}
	err := group.Wait()
	if err == nil {
		err = m.records.Put(records...)
	}
	if err == nil {
		return instances, nil
	}
	errs := []error{err}
	for _, inst := range instances {
		if inst != nil {
			errs = append(errs, inst.Destroy(ctx, err))
		}
	}
	return nil, errors.Join(errs...)
}

// admit refuses children that the host has no memory for. Call done when they are up, or have failed.
func (m *Manager) admit(count int) (done func(), err error) {
	available, reserve := host.AvailableMemory(), m.parts.Limits.ChildReserveBytes
	m.mu.Lock()
	defer m.mu.Unlock()
	if reserve > 0 && int64(m.starting+count) > available/reserve {
		return nil, errdefs.Unavailable.Errorf("the host is full: it has %d MiB free, room for %d more children at %d MiB each (limits.child_reserve_bytes), and %d were asked for",
			available>>20, max(available/reserve-int64(m.starting), 0), reserve>>20, count)
	}
	m.starting += count
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.starting -= count
	}, nil
}
