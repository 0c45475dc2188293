package sandbox

import (
	"context"
	"fmt"
	"log/slog"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
)

// revivals is how many adopted VMs are seen to at once.
const revivals = 8

// recover adopts the sandboxes of the last daemon, and removes what belongs to none.
func (m *Manager) recover(ctx context.Context) error {
	records, err := m.records.All()
	if err != nil {
		return err
	}
	wanted := map[string]vm.Wanted{}
	for _, record := range records {
		wanted[record.Instance] = vm.Wanted{Restored: len(record.Mapped) > 0}
		m.parts.Snapshots.Retain(record.holds()...)
	}
	running, err := m.parts.Runner.Recover(ctx, wanted)
	if err != nil {
		return fmt.Errorf("recovering sandboxes: %w", err)
	}
	// Before any sandbox can act, since a pause's draft would pass for garbage.
	if err := m.parts.Snapshots.Sweep(ctx); err != nil {
		return err
	}
	if err := m.sweepHistories(ctx, records); err != nil {
		slog.Warn("removing the history of sandboxes that are gone", "error", err)
	}
	var group errgroup.Group
	group.SetLimit(revivals)
	for i, record := range records {
		if inst := running[record.Instance]; inst != nil {
			group.Go(func() error { m.revive(ctx, &records[i], inst); return nil })
		}
	}
	_ = group.Wait()
	for _, record := range records {
		var seat *admission.Reservation
		if running[record.Instance] != nil {
			seat = m.parts.Gate.Adopt(record.Tenant, record.use())
		}
		s := m.add(record, running[record.Instance], seat)
		m.republish(s)
		if record.State == Running && running[record.Instance] == nil {
			m.fail(s, record.Instance, "its VMM ended while no daemon was running, or the host was restarted")
		}
	}
	if err := m.killOrphans(ctx, records); err != nil {
		slog.Warn("killing the children of sandboxes that are gone", "error", err)
	}
	return nil
}

func (m *Manager) revive(ctx context.Context, record *Record, inst *vm.Instance) {
	if record.Platform == (snapshot.Platform{}) {
		record.Platform = m.inferPlatform(ctx, *record)
		if err := m.records.Put(*record); err != nil {
			slog.Warn("recording a sandbox's VMM", "sandbox", record.ID, "error", err)
		}
	}
	if inst.FoundPaused {
		if err := m.keepCapture(tenant.As(ctx, record.Tenant), record, inst); err != nil {
			slog.Warn("saving a sandbox that was found paused", "sandbox", record.ID, "error", err)
		}
	}
	inst.Revive(ctx)
	m.adoptLink(ctx, inst, *record)
}

// inferPlatform is for an instance of the first release, which did not record it. Its head was saved by
// the same VMM or has been restored by it, unless the sandbox was spawned cold and never saved.
func (m *Manager) inferPlatform(ctx context.Context, record Record) snapshot.Platform {
	head, err := m.parts.Snapshots.AcquireID(record.Head.Snapshot)
	if err != nil {
		return m.parts.Snapshots.Platform()
	}
	defer m.parts.Snapshots.Release(ctx, head.Hold())
	if len(record.Mapped) == 0 && head.ID == record.Origin {
		return m.parts.Snapshots.Platform()
	}
	return head.Hypervisor
}

// keepCapture makes a stopped guest's present its head. The capture that it was stopped for is lost, and with it the VMM's list of changed pages.
func (m *Manager) keepCapture(ctx context.Context, record *Record, inst *vm.Instance) error {
	snapshots := m.parts.Snapshots
	options := snapshot.BranchOptions{Naming: snapshot.Naming{BranchedFrom: record.ID}, Env: record.plainEnv(), Hold: true, Platform: record.Platform}
	b, err := snapshots.BeginBranch(ctx, inst, record.Head.Snapshot, options)
	if err != nil {
		return err
	}
	defer b.Close(ctx, nil)
	manifest, err := b.Commit(ctx)
	if err != nil {
		return err
	}
	saved, old := *record, record.Head
	saved.Head = manifest.Hold()
	if err := m.records.Put(saved); err != nil {
		snapshots.Release(ctx, saved.Head)
		return err
	}
	*record = saved
	if err = b.Advance(ctx, manifest); err == nil {
		snapshots.Release(ctx, old)
	}
	return err
}
