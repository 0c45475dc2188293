package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/sandbox/changes"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
)

const (
	// A reader is a frozen VM that shows a snapshot's files. It counts against no quota, so these bound them.
	maxReaders, readersPerTenant = 16, 2
	comparisonTimeout            = 30 * time.Minute
)

// Scope is the part of a disk that a diff or a merge looks at.
type Scope struct {
	// Path is a directory, by default the root.
	Path    string
	Exclude []string
}

func (scope Scope) in(record Record) guest.Path {
	return guest.Path{Name: cmp.Or(scope.Path, "/"), Dir: record.Dir, User: record.User}
}

// Diff lists what differs in a sandbox from another, from a snapshot of a tag, or by default from its origin.
func (m *Manager) Diff(ctx context.Context, id, against string, scope Scope) (found []changes.Change, err error) {
	err = m.compare(ctx, id, scope, func(ctx context.Context, record Record, use useTree) error {
		if _, err := m.find(ctx, against); err == nil {
			return m.visit(ctx, against, func(client *guest.Client, other Record) error {
				return use(client.Tree(scope.in(record)), m.MachineOf(other))
			})
		} else if against == "" {
			return m.readBase(ctx, record.Origin, record, scope, use)
		}
		manifest, err := m.parts.Snapshots.Acquire(tenant.As(ctx, record.Tenant), against)
		if errors.Is(err, errdefs.NotFound) {
			return errdefs.NotFound.Errorf("against: %.80q is neither a sandbox nor a snapshot", against)
		} else if err != nil {
			return err
		}
		return m.read(ctx, manifest, record, scope, use)
	}, func(ctx context.Context, c *changes.Comparison) error {
		found, err = c.Diff(ctx)
		return err
	})
	return found, err
}

// Merge makes in a sandbox the changes that another has made since their paths parted: all, or with conflicts none.
func (m *Manager) Merge(ctx context.Context, id, from string, scope Scope) (merge *changes.Merge, err error) {
	s, source, err := m.findPair(ctx, id, from)
	if err != nil {
		return nil, err
	} else if s == source {
		return nil, errdefs.Invalid.Errorf("sandbox %s cannot be merged into itself", from)
	}
	var present *snapshot.Manifest
	var merged Merged
	err = m.compare(ctx, from, scope, func(ctx context.Context, record Record, use useTree) error {
		target, _ := s.current()
		merged = Merged{Into: id, Scope: scope.key(record), At: time.Now().UTC(), Rollbacks: record.Rollbacks, IntoRollbacks: target.Rollbacks}
		present = m.saveForMerge(ctx, from)
		return m.readBase(ctx, m.mergeBase(ctx, target, record, scope), record, scope, use)
	}, func(ctx context.Context, c *changes.Comparison) error {
		return m.visit(ctx, id, func(client *guest.Client, record Record) error {
			if merge, err = c.Merge(ctx, client.Tree(scope.in(record))); err != nil || len(merge.Conflicts) > 0 || len(merge.Changes) == 0 {
				return err
			}
			entry := history.Entry{Kind: history.Merge, Text: fmt.Sprint(from, " ", scope.in(record).Name)}
			return m.asStep(ctx, s, entry, func() error { return merge.Apply(ctx) })
		})
	})
	if present != nil {
		defer m.parts.Snapshots.Release(ctx, present.Hold())
		if merged.Snapshot = present.ID; err == nil && len(merge.Conflicts) == 0 {
			m.noteMerge(context.WithoutCancel(ctx), from, merged)
		}
	}
	return merge, err
}

// useTree is given the older side of a comparison.
type useTree func(guest.Tree, vm.Machine) error

// compare keeps both sides open while then runs.
func (m *Manager) compare(ctx context.Context, id string, scope Scope, older func(context.Context, Record, useTree) error, then func(context.Context, *changes.Comparison) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, comparisonTimeout, errdefs.Unavailable.Errorf("the guests have not done their part in %s", comparisonTimeout))
	defer cancel()
	if err := errors.Join(changes.CheckPatterns(scope.Exclude), guest.CheckPath("path", cmp.Or(scope.Path, "/"))); err != nil {
		return err
	}
	return m.visit(ctx, id, func(client *guest.Client, record Record) error {
		done, err := m.comparing.Acquire(ctx, record.Tenant)
		if err != nil {
			return err
		}
		defer done()
		return older(ctx, record, func(old guest.Tree, machine vm.Machine) error {
			sides := changes.Sides{Old: old, New: client.Tree(scope.in(record)), Exclude: scope.Exclude}
			sides.SameImage = machine.Image != "" && machine.Image == m.MachineOf(record).Image
			c, err := changes.Compare(ctx, sides)
			if err != nil {
				return fmt.Errorf("comparing %.300s: %w", scope.in(record).Name, err)
			}
			return then(ctx, c)
		})
	})
}

// MachineOf is empty if the sandbox has moved on meanwhile.
func (m *Manager) MachineOf(record Record) vm.Machine {
	head, err := m.parts.Snapshots.AcquireID(record.Head.Snapshot)
	if err != nil {
		return vm.Machine{}
	}
	defer m.parts.Snapshots.Release(context.Background(), head.Hold())
	return head.Machine
}

// readBase is read for the id of a snapshot that a sandbox holds.
func (m *Manager) readBase(ctx context.Context, base string, like Record, scope Scope, use useTree) error {
	if base == "" {
		return errdefs.Conflict.Errorf("the snapshot that the changes of sandbox %s count from is not on this host", like.ID)
	}
	manifest, err := m.parts.Snapshots.AcquireID(base)
	if err != nil {
		return err
	}
	return m.read(ctx, manifest, like, scope, use)
}

// read shows a held snapshot's files through a reader, and releases the hold.
// The reader's link stays closed, and it is on no record, so a crash leaves it to be swept.
func (m *Manager) read(ctx context.Context, manifest *snapshot.Manifest, like Record, scope Scope, use useTree) (err error) {
	defer m.parts.Snapshots.Release(ctx, manifest.Hold())
	seats, err := m.parts.Gate.Admit(ctx, admission.Request{Owner: like.Tenant, Count: 1, Wait: like.Wait})
	if err != nil {
		return err
	}
	defer seats[0].Release()
	origin, err := m.origins(ctx, manifest, false, like.Limits)()
	if errors.Is(err, snapshot.ErrForeign) && !manifest.DiskSynced { // its disk would show changes that nobody made
		return errdefs.Conflict.Errorf("the snapshot to compare with may have files in its memory alone, and another VMM or CPU saved that: diff against a sandbox or a branch, or copy the files")
	} else if errors.Is(err, snapshot.ErrForeign) {
		origin, err = m.origins(ctx, manifest, true, like.Limits)()
	}
	if err != nil {
		return err
	}
	inst, err := m.parts.Runner.Start(ctx, origin)
	if err != nil {
		return err
	}
	defer func() {
		if err := inst.Destroy(ctx, errors.New("its files have been read")); err != nil {
			slog.Error("removing the VM that showed a snapshot's files", "error", err)
		}
	}()
	seats[0].Occupy(inst.Pid, admission.Use{})
	if err := inst.Guest.Freeze(ctx); err != nil {
		return err
	}
	return use(inst.Guest.Tree(scope.in(like)), manifest.Machine)
}
