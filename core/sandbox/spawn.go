package sandbox

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/idempotency"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/cgroup"
	"github.com/forkd/forkd/core/volume"
)

// Spec says what children to start. What is nil takes the default, or in a fork the source's.
type Spec struct {
	Count int
	Env   map[string]string
	Settings
	// Reseed gives the warm interpreter's generators new seeds.
	Reseed *bool
	// Cold boots from the disk, and restores nothing.
	Cold bool
	// Tentative is for children that may be thrown away: see restrain.
	Tentative bool
	// Limits that are 0 are none, or in a fork the source's.
	Limits cgroup.Limits
	Rates  vm.Rates
	// Wait is how long to queue for room.
	Wait *time.Duration
	// Volumes replace those of a fork's source.
	Volumes []volume.Mount
	// Inherited is a spawn's default network and secrets, when it carries on for an earlier sandbox.
	Inherited Egress
	// SelfForkLimit is how many descendants each may have by forks from inside.
	SelfForkLimit *int
	// Pinned starts them on this node of a cluster, and keeps them there.
	Pinned bool

	// birth is set for a fork from inside.
	birth *Family
	// atOnce leaves Wait to the children's wake-ups.
	atOnce bool
}

func (spec Spec) limitsOr(usual cgroup.Limits) cgroup.Limits {
	return cgroup.Limits{MemoryMiB: cmp.Or(spec.Limits.MemoryMiB, usual.MemoryMiB), CPU: cmp.Or(spec.Limits.CPU, usual.CPU)}
}

// waitOr is how long this call may queue for room.
func (spec Spec) waitOr(usual time.Duration) time.Duration {
	if spec.atOnce {
		return 0
	}
	return *cmp.Or(spec.Wait, &usual)
}

func (m *Manager) check(spec Spec) error {
	if limit := m.parts.Limits.Children; spec.Count < 1 || spec.Count > limit {
		return errdefs.Invalid.Errorf("n is %d, and must be from 1 to %d (limits.children)", spec.Count, limit)
	}
	return errors.Join(guest.CheckEnv(spec.Env), label.Check(spec.Labels), m.parts.Runner.CheckLimits(spec.Limits), m.parts.Runner.CheckRates(spec.Rates))
}

// Spawn starts children of a snapshot in parallel. It returns when all are ready, or with an error and none.
func (m *Manager) Spawn(ctx context.Context, tag string, spec Spec) ([]Status, error) {
	if earlier := m.repeated(ctx, spec); earlier != nil {
		return earlier, nil
	} else if m.parts.Fleet != nil && !spec.Pinned {
		return m.spread(ctx, tag, spec)
	}
	manifest, err := m.parts.Snapshots.Acquire(ctx, tag)
	if err != nil {
		return nil, cmp.Or(m.check(spec), err)
	}
	like := Record{Tenant: tenant.Caller(ctx), VCPUs: manifest.Machine.VCPUs, MemoryMiB: manifest.Machine.MemoryMiB}
	return m.startFrom(ctx, manifest, like, Record{SnapshotTag: tag, Reseed: true, Egress: spec.Inherited}, spec)
}

// startFrom releases the manifest's hold.
func (m *Manager) startFrom(ctx context.Context, manifest *snapshot.Manifest, like, model Record, spec Spec) ([]Status, error) {
	defer m.parts.Snapshots.Release(ctx, manifest.Hold())
	if !spec.Cold {
		err := m.check(spec) // before a wait for nothing
		if err == nil {
			manifest, err = m.parts.Restorable(ctx, manifest, spec.waitOr(like.Wait))
		}
		if err != nil {
			return nil, err
		}
		defer m.parts.Snapshots.Release(ctx, manifest.Hold())
	}
	return m.startChildren(ctx, like, spec, func() (*snapshot.Manifest, Record, error) {
		held, err := m.parts.Snapshots.AcquireID(manifest.ID) // anew, since compaction may have shortened its chain meanwhile
		return held, model, err
	})
}

// Fork is Spawn from a sandbox as it is now. The source carries on as it was.
func (m *Manager) Fork(ctx context.Context, id string, spec Spec) ([]Status, error) {
	return m.ForkAt(ctx, id, 0, spec)
}

// ForkAt is Fork from the checkpoint before a step, or with 0 from the present. Either way the children inherit today's settings.
func (m *Manager) ForkAt(ctx context.Context, id string, step int, spec Spec) ([]Status, error) {
	if earlier := m.repeated(ctx, spec); earlier != nil {
		return earlier, nil
	}
	s, err := m.find(ctx, id)
	if err != nil {
		return nil, err
	}
	like, _ := s.current()
	start := m.startChildren
	if m.mustSpill(like, spec) {
		start = m.spill
	}
	return start(ctx, like, spec, func() (manifest *snapshot.Manifest, inherited Record, err error) {
		var tip int
		source, err := m.change(ctx, id, func(s *sandbox) error {
			if step == 0 {
				tip = s.history.Tip()
				manifest, err = m.takePresent(ctx, s, spec.Cold)
				return err
			}
			entry, err := m.findCheckpoint(ctx, s, UndoSpec{Before: step}, "forked from")
			if err == nil {
				tip = entry.After
				manifest, err = m.parts.Snapshots.Acquire(s.asOwner(ctx), entry.Checkpoint)
			}
			return err
		})
		return manifest, Record{
			ForkedFrom: id, SnapshotTag: source.SnapshotTag, OwnEnv: source.OwnEnv, Labels: source.Labels, Volumes: source.Volumes,
			Reseed: source.Reseed, TTL: source.TTL, IdlePause: source.IdlePause, Egress: source.Egress, Rates: source.Rates,
			Ancestors: m.ancestorsOfFork(source.Record), ForkedAfter: tip, Checkpoints: source.Checkpoints, Tentative: source.Tentative, Family: Family{Limit: source.Family.Limit}, Lifecycle: source.Lifecycle,
		}, err
	})
}

// startChildren calls take for the held snapshot and the defaults, once the request is known to be
// good and has room. like has the children's tenant, sizes, and default limits and wait.
func (m *Manager) startChildren(ctx context.Context, like Record, spec Spec, take func() (*snapshot.Manifest, Record, error)) ([]Status, error) {
	if err := m.check(spec); err != nil {
		return nil, err
	}
	changeEgress, err := m.egressChange(like.Tenant, spec.Settings)
	if err != nil {
		return nil, err
	}
	like.Limits = spec.limitsOr(like.Limits)
	if spec.Wait != nil {
		like.Wait = *spec.Wait
	}
	seats, err := m.admit(ctx, like, spec.Count, spec.waitOr(like.Wait))
	if err != nil {
		return nil, err
	}
	defer func() {
		for _, unused := range seats {
			unused.Release()
		}
	}()
	manifest, model, err := take()
	if err != nil {
		return nil, err
	}
	defer m.parts.Snapshots.Release(ctx, manifest.Hold())

	if spec.Tentative {
		model.restrain()
	}
	releaseVolumes, err := m.holdVolumes(ctx, like.Tenant, &model, spec.Volumes)
	if err != nil {
		return nil, err
	}
	defer releaseVolumes()
	spec.apply(&model)
	model.Lifecycle.Boot = false
	changeEgress(&model.Egress)
	if err := model.checkClash(spec.Env); err != nil {
		return nil, err
	}
	model.Rates = spec.Rates.Or(model.Rates)
	model.Tenant, model.Limits, model.Wait, model.Node, model.Pinned = like.Tenant, like.Limits, like.Wait, m.node(), spec.Pinned
	model.VCPUs, model.MemoryMiB = manifest.Machine.VCPUs, manifest.Machine.MemoryMiB
	for _, seat := range seats { // a fork's source may have been rolled back to a larger machine meanwhile
		if err := seat.Grow(model.use()); err != nil {
			return nil, err
		}
	}
	if spec.Reseed != nil {
		model.Reseed = *spec.Reseed
	}
	if model.Origin = manifest.ID; spec.birth != nil {
		model.Family = *spec.birth
	} else if spec.SelfForkLimit != nil {
		model.Family.Limit = *spec.SelfForkLimit
	}
	ownEnv := map[string]string{}
	maps.Copy(ownEnv, model.OwnEnv)
	maps.Copy(ownEnv, spec.Env)
	model.OwnEnv, model.CreatedAt, model.Call = ownEnv, time.Now().UTC(), idempotency.Of(ctx)
	records := make([]Record, spec.Count)
	for i := range records {
		records[i] = model
		if records[i].ID = m.newID(); spec.birth != nil {
			records[i].Family.Index = i + 1
		}
	}
	policy := m.bounded(model)
	var spares []*spare
	if !spec.Cold {
		spares = m.pool.take(manifest.ID, model, spec.Count)
	} else if !manifest.DiskSynced {
		if manifest, err = m.parts.Snapshots.RecoverFiles(tenant.As(ctx, like.Tenant), m.parts.Runner, manifest, like.Limits); err != nil {
			return nil, err
		}
		defer m.parts.Snapshots.Release(ctx, manifest.Hold())
	}
	for _, sp := range spares { // they may map layers that compaction has replaced since
		defer m.parts.Snapshots.Release(ctx, sp.manifest.Hold())
	}
	defer m.pool.refill()
	instances, err := m.startAll(ctx, manifest, spec.Cold, records, spares)
	if err != nil {
		return nil, err
	}
	statuses := make([]Status, len(records))
	for i, record := range records {
		m.parts.Snapshots.Retain(record.holds()...)
		statuses[i] = m.add(record, instances[i], seats[i]).status()
	}
	seats = nil
	return statuses, m.catchUp(ctx, model, policy)
}

// startAll gives each record an instance, and stores them in one transaction.
func (m *Manager) startAll(ctx context.Context, manifest *snapshot.Manifest, cold bool, records []Record, spares []*spare) ([]*vm.Instance, error) {
	instances := make([]*vm.Instance, len(records))
	group, starting := errgroup.WithContext(ctx)
	_, turns := m.starting.Load()
	group.SetLimit(turns) // so that a large batch does not stand before all its owner's later calls
	origin := m.origins(ctx, manifest, cold, records[0].Limits)
	for i := range records {
		group.Go(func() (err error) {
			if i < len(spares) {
				instances[i] = m.handOut(starting, spares[i], &records[i])
			}
			if err = context.Cause(starting); err == nil && instances[i] == nil {
				instances[i], err = m.start(starting, &records[i], manifest, origin, spawning)
			}
			return err
		})
	}
	err := group.Wait()
	if err == nil {
		for i := range records {
			records[i].setTTL(records[i].TTL) // it counts from when they are handed out
		}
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

// originFreshness is well within the minute for which a view of memory can be opened.
const originFreshness = 10 * time.Second

// origins resolves a snapshot once for many instances, and again if they take long.
func (m *Manager) origins(ctx context.Context, manifest *snapshot.Manifest, cold bool, limits cgroup.Limits) func() (vm.Origin, error) {
	var mu sync.Mutex
	var origin vm.Origin
	var resolved time.Time
	var err error
	return func() (vm.Origin, error) {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(resolved) > originFreshness {
			origin, err = m.parts.Snapshots.Origin(ctx, manifest, cold)
			if origin.Limits = limits; err == nil && limits.MemoryMiB != 0 {
				m.parts.Runner.ChargeShared(origin.Memory, limits.MemoryMiB)
			}
			resolved = time.Now()
		}
		return origin, err
	}
}

// start returns an instance that is ready, and points the record at it.
func (m *Manager) start(ctx context.Context, record *Record, manifest *snapshot.Manifest, origins func() (vm.Origin, error), how transition) (*vm.Instance, error) {
	done, err := m.awaitTurn(ctx, record.Tenant)
	if err != nil {
		return nil, err
	}
	defer done()
	origin, err := origins()
	if err != nil {
		return nil, err
	}
	origin.Rates = record.Rates
	inst, err := m.parts.Runner.Start(ctx, origin)
	if err != nil && origin.Memory != nil {
		return nil, manifest.Explain(err)
	} else if err != nil {
		return nil, err
	}
	record.setEnv(guest.MergeEnv(manifest.Env, record.OwnEnv))
	identity := guest.Identity{
		Hostname: record.ID, Reseed: record.Reseed && how != waking, Woken: how == waking, HasVolumes: len(record.Volumes) > 0, Attended: record.Family.Limit > 0,
	}
	err = inst.Renew(ctx, identity)
	if err == nil {
		err = m.openLink(ctx, inst, *record, how == spawning)
	}
	if err == nil && origin.Memory == nil { // before the mounts, as in the build
		record.Warning, err = finishBoot(ctx, inst, manifest, identity)
	}
	if err == nil {
		err = volume.MountIn(ctx, inst.Guest, record.Volumes, how == waking)
	}
	if err != nil {
		return nil, errors.Join(m.parts.Runner.BlameLimit(inst.ID, record.Limits, err), inst.Destroy(ctx, err))
	}
	m.point(record, inst, manifest, origin.Memory != nil)
	return inst, nil
}

func (m *Manager) point(record *Record, inst *vm.Instance, manifest *snapshot.Manifest, restored bool) {
	record.State, record.Reason, record.Instance, record.AbandonedAt = Running, "", inst.ID, time.Time{}
	record.Head, record.Mapped = manifest.Hold(), nil
	record.Dir, record.User, record.DiskMiB = manifest.Dir, manifest.User, manifest.Machine.DiskMiB
	if restored {
		record.Mapped = manifest.Layers
	}
	record.Hypervisor, record.Isolation, record.Platform = m.parts.Backends.Hypervisor.Name, m.parts.Backends.Isolation(), m.parts.Snapshots.Platform()
}
