package sandbox

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
)

// revivals is how many adopted VMs are seen to at once.
const revivals = 8

// Recover adopts the sandboxes of the last daemon, and removes what belongs to none.
func (m *Manager) Recover(ctx context.Context) error {
	records, err := m.records.All()
	if err != nil {
		return err
	}
	wanted := map[string]vm.Wanted{}
	for _, record := range records {
		wanted[record.Instance] = vm.Wanted{Restored: len(record.Mapped) > 0, Owner: record.Tenant, Use: record.Use(), Limits: record.Limits}
		m.Snapshots.Retain(record.Refs()...)
	}
	running, err := m.Launcher.Recover(ctx, wanted)
	if err != nil {
		return fmt.Errorf("recovering sandboxes: %w", err)
	}
	// Before any sandbox can act, since a pause's draft would pass for garbage.
	if err := m.Snapshots.Sweep(ctx); err != nil {
		return err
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
		s := m.add(record, running[record.Instance])
		if record.State == Running && running[record.Instance] == nil {
			reason := m.Launcher.BlameLimit(record.Instance, errors.New("its VMM ended while no daemon was running, or the host was restarted"))
			_ = s.Operate(ctx, func(_ context.Context, op *Operation) error { op.Fail(reason.Error()); return nil })
		}
	}
	for _, h := range m.hooks {
		if h.Recovered != nil {
			h.Recovered(tenant.As(ctx, tenant.Admin))
		}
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
	m.networks.adoptLink(ctx, inst, *record)
}

// inferPlatform is for an instance of the first release, which did not record it. Its head was saved by
// the same VMM or has been restored by it, unless the sandbox was spawned cold and never saved.
func (m *Manager) inferPlatform(ctx context.Context, record Record) snapshot.Platform {
	head, err := m.Snapshots.AcquireID(record.Head.Snapshot)
	if err != nil {
		return m.Snapshots.Platform()
	}
	defer m.Snapshots.Release(ctx, head.Ref())
	if len(record.Mapped) == 0 && head.ID == record.Origin {
		return m.Snapshots.Platform()
	}
	return head.Hypervisor
}

// keepCapture makes a stopped guest's present its head. The capture that it was stopped for is lost, and with it the VMM's list of changed pages.
func (m *Manager) keepCapture(ctx context.Context, record *Record, inst *vm.Instance) error {
	snapshots := m.Snapshots
	c, err := m.capture(ctx, *record, inst, snapshot.BranchOptions{Hold: true})
	if err != nil {
		return err
	}
	defer c.close(ctx, nil)
	manifest, err := c.branch.Commit(ctx, c.captured)
	if err != nil {
		return err
	}
	saved, old := *record, record.Head
	saved.Head = manifest.Ref()
	if err := m.records.Put(saved); err != nil {
		snapshots.Release(ctx, saved.Head)
		return err
	}
	*record = saved
	if err = c.captured.Committed(ctx, manifest.Layers); err == nil {
		snapshots.Release(ctx, old)
	}
	return err
}

// SweepDir removes from a feature's directory the entries that are named after no sandbox.
func (m *Manager) SweepDir(dir string) error {
	names, err := fsutil.Names(dir)
	for _, name := range names {
		if !m.Has(name) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, name)))
		}
	}
	return err
}
