package sandbox

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/idempotency"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
)

// Spawn starts children of a snapshot in parallel. It returns when all are ready, or with an error and none.
func (m *Manager) Spawn(ctx context.Context, tag string, request Request) ([]Status, error) {
	if earlier := m.StartedBy(ctx); earlier != nil {
		return earlier, nil
	} else if err := m.Check(request); err != nil {
		return nil, err
	}
	manifest, err := m.Snapshots.Acquire(ctx, tag)
	if err != nil {
		return nil, err
	}
	defer m.Snapshots.Release(ctx, manifest.Ref())
	return m.SpawnFrom(ctx, manifest, Defaults(tenant.Caller(ctx), tag, request), request)
}

// Defaults is the record that the children of a spawn start with, before the request is laid over it.
func Defaults(owner, tag string, request Request) Record {
	return Record{Spec: Spec{Tenant: owner, SnapshotTag: tag, Reseed: true, Egress: request.Inherited}}
}

// SpawnFrom is Spawn for a held snapshot and a request that has passed Check.
func (m *Manager) SpawnFrom(ctx context.Context, manifest *snapshot.Manifest, defaults Record, request Request) (_ []Status, err error) {
	defaults.VCPUs, defaults.MemoryMiB = manifest.Machine.VCPUs, manifest.Machine.MemoryMiB
	if request.Size != (snapshot.Size{}) { // a variant is made as the snapshot's owner, so the caller's quota comes first
		_, err := request.Size.Of(manifest.Machine)
		if err := cmp.Or(err, m.Launcher.Controller.CheckQuota(defaults.Tenant, admission.Use{}, request.Sized(defaults).Use())); err != nil {
			return nil, err
		}
	}
	if !request.Cold {
		if manifest, err = m.Restorable(ctx, manifest, request.Size, request.queueTime(defaults)); err != nil {
			return nil, err
		}
		defer m.Snapshots.Release(ctx, manifest.Ref())
	}
	return m.startChildren(ctx, defaults, request, func() (Source, error) {
		held, err := m.Snapshots.AcquireID(manifest.ID) // anew, since compaction may have shortened its chain meanwhile
		return Source{held, defaults, func() { m.Snapshots.Release(ctx, held.Ref()) }}, err
	})
}

// Source is what children start from.
type Source struct {
	Snapshot *snapshot.Manifest
	// Defaults is the children's record, before the request is laid over it.
	Defaults Record
	// Release lets go of the snapshots that those two name.
	Release func()
}

// Fork is Spawn from a sandbox as it is now. The source carries on as it was.
func (m *Manager) Fork(ctx context.Context, id string, request Request) ([]Status, error) {
	if earlier := m.StartedBy(ctx); earlier != nil {
		return earlier, nil
	}
	s, err := m.Find(ctx, id)
	if err == nil {
		err = m.Check(request)
	}
	if err != nil {
		return nil, err
	}
	return m.startChildren(ctx, s.Record(), request, func() (Source, error) { return s.ForkSource(ctx, request) })
}

// ForkSource captures the sandbox for a fork. The children inherit today's settings, even from an earlier snapshot.
func (s *Sandbox) ForkSource(ctx context.Context, request Request) (source Source, err error) {
	err = s.Operate(ctx, func(ctx context.Context, op *Operation) (err error) {
		child := Record{ForkedFrom: s.ID}
		for _, h := range s.m.hooks {
			if h.Forking != nil {
				h.Forking(s, &child)
			}
		}
		if request.From != nil {
			source.Snapshot, err = request.From(ctx, op, &child)
		} else {
			source.Snapshot, err = op.Present(ctx, request.Cold)
		}
		if err != nil {
			return err
		}
		child.Spec = s.Record().Spec
		s.m.Snapshots.Retain(child.Refs()...) // the source may be killed before its children are on record
		source.Defaults, source.Release = child, func() { s.m.Snapshots.Release(ctx, append(child.Refs(), source.Snapshot.Ref())...) }
		return nil
	})
	return source, err
}

// startChildren asks for the source only once the children are admitted, so that a call that is refused captures nothing.
// like has their owner, their size, and their default limits and wait.
func (m *Manager) startChildren(ctx context.Context, like Record, request Request, getSource func() (Source, error)) ([]Status, error) {
	changeEgress, err := m.networks.egressChange(like.Tenant, request.Settings)
	if err != nil {
		return nil, err
	}
	reservations, err := m.Launcher.Admit(ctx, admission.Request{Owner: like.Tenant, Count: request.Count, Each: request.Sized(like).Use(), Wait: request.queueTime(like)})
	if err != nil {
		return nil, err
	}
	defer func() {
		for _, reservation := range reservations {
			reservation.Release()
		}
	}()
	source, err := getSource()
	if err != nil {
		return nil, err
	}
	defer source.Release()

	machine := source.Snapshot.Machine
	if request.Size != (snapshot.Size{}) {
		if machine, err = request.Size.Of(machine); err != nil {
			return nil, err
		} else if machine != source.Snapshot.Machine && !request.Cold {
			return nil, snapshot.ErrFixedSize
		}
	}
	child := source.Defaults
	if request.Tentative {
		child.restrain()
	}
	releaseVolumes, err := m.holdVolumes(ctx, &child, request.Volumes)
	if err != nil {
		return nil, err
	}
	defer releaseVolumes()
	request.apply(&child)
	changeEgress(&child.Egress)
	if err := child.checkClash(request.Env); err != nil {
		return nil, err
	}
	child.Node, child.Origin, child.CreatedAt, child.Call = m.Node, source.Snapshot.ID, time.Now().UTC(), idempotency.Of(ctx)
	child.VCPUs, child.MemoryMiB = machine.VCPUs, machine.MemoryMiB
	if !request.Sized(like).Use().Covers(child.Use()) { // a fork's source was rolled back to a larger machine meanwhile
		for _, reservation := range reservations {
			if err := m.Launcher.Grow(ctx, reservation, child.Use()); err != nil {
				return nil, err
			}
		}
	}
	policy := m.networks.bounded(child)
	manifest := source.Snapshot
	if request.Cold {
		if manifest, err = m.disks().ToBoot(tenant.As(ctx, child.Tenant), reservations[0], manifest, machine, child.Limits); err != nil {
			return nil, err
		}
		defer m.Snapshots.Release(ctx, manifest.Ref())
	}
	statuses, err := m.launchChildren(ctx, reservations, manifest, child, request.Cold)
	if err != nil {
		return nil, err
	}
	return statuses, m.catchUp(ctx, child, policy)
}

// launchChildren starts a sandbox like child on each reservation, and stores them all in one transaction.
func (m *Manager) launchChildren(ctx context.Context, reservations []*admission.Reservation, manifest *snapshot.Manifest, child Record, cold bool) (_ []Status, err error) {
	var warm []WarmVM
	if !cold {
		warm = m.TakeWarm(manifest, child, len(reservations))
	}
	records := slices.Repeat([]Record{child}, len(reservations))
	for i := range records {
		if records[i].ID = m.NewID(); child.Family.Head != "" {
			records[i].Family.Index = i + 1
		}
	}
	batch := m.batchOf(child, manifest, cold, len(warm), reservations...)
	binds := newLaterBinds(ctx)
	batch.Ready = func(ctx context.Context, i int, inst *vm.Instance) (err error) {
		records[i].Pooled = false
		m.point(&records[i], inst, manifest, cold)
		records[i].Warning, err = m.ready(ctx, inst, records[i], manifest, spawning, cold, func() error {
			if cold { // its recipe may need the network
				return m.networks.bind(ctx, inst, child)
			}
			binds.add(inst, func(ctx context.Context) error { return m.networks.bind(ctx, inst, child) })
			return nil
		})
		return err
	}
	batch.Checkout = func(ctx context.Context, i int, _ *vm.Instance) error { return m.checkOut(ctx, warm[i], &records[i]) }
	for _, each := range warm { // they may map layers that compaction has replaced since
		defer m.Snapshots.Release(ctx, each.Snapshot.Ref())
		batch.Warm = append(batch.Warm, each.Instance)
	}
	instances, err := m.Launcher.Launch(ctx, batch)
	if err = cmp.Or(err, binds.finish()); err != nil {
		return nil, vm.DestroyAll(ctx, instances, err)
	}
	for i := range records {
		records[i].setTTL(records[i].TTL) // it counts from when they are ready
	}
	if err := m.records.Put(records...); err != nil {
		return nil, vm.DestroyAll(ctx, instances, err)
	}
	statuses := make([]Status, len(records))
	for i, record := range records {
		m.Snapshots.Retain(record.Refs()...)
		// Without its PSS, which takes a walk of its page tables.
		pid := instances[i].Pid
		statuses[i] = Status{Record: m.add(record, instances[i]).Record(), Pid: pid, Memory: host.Memory{Private: host.PrivateMemory(pid)}}
	}
	return statuses, nil
}
