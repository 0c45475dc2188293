package changes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
)

const (
	// A reader is a frozen VM that shows a snapshot's files. These bound the comparisons, each of which may have one.
	maxReaders, readersPerTenant = 16, 2
	comparisonTimeout            = 30 * time.Minute
)

// Service compares the files of one host's sandboxes, and brings one's work into another.
type Service struct {
	m         *sandbox.Manager
	history   *history.Service
	comparing *admission.FairSemaphore
}

// New returns a service that records each merge and adoption as a step.
func New(m *sandbox.Manager, steps *history.Service) *Service {
	svc := &Service{m, steps, admission.NewFairSemaphore(maxReaders, readersPerTenant)}
	m.Register(sandbox.Hooks{Forking: svc.noteAncestors})
	return svc
}

// Scope is the part of a disk that a diff or a merge looks at.
type Scope struct {
	// Path is a directory, by default the root.
	Path    string
	Exclude []string
}

func (scope Scope) in(record sandbox.Record) guest.Path {
	return guest.Path{Name: cmp.Or(scope.Path, "/"), Dir: record.Dir, User: record.User}
}

// Diff lists what differs in a sandbox from another, from a snapshot of a tag, or by default from its origin.
func (svc *Service) Diff(ctx context.Context, id, against string, scope Scope) (found []Change, err error) {
	err = svc.compare(ctx, id, scope, func(ctx context.Context, record sandbox.Record, use useTree) error {
		if _, err := svc.m.Find(ctx, against); err == nil {
			return svc.m.Visit(ctx, against, func(other sandbox.Visit) error {
				return use(other.Guest.Tree(scope.in(record)), svc.m.MachineOf(other.Record))
			})
		} else if against == "" {
			return svc.readBase(ctx, record.Origin, record, scope, use)
		}
		manifest, err := svc.m.Snapshots.Acquire(tenant.As(ctx, record.Tenant), against)
		if errors.Is(err, errdefs.NotFound) {
			return errdefs.NotFound.Errorf("against: %.80q is neither a sandbox nor a snapshot", against)
		} else if err != nil {
			return err
		}
		return svc.read(ctx, manifest, record, scope, use)
	}, func(ctx context.Context, c *Comparison) error {
		found, err = c.Diff(ctx)
		return err
	})
	return found, err
}

// Merge makes in a sandbox the changes that another has made since their paths parted: all, or with conflicts none.
func (svc *Service) Merge(ctx context.Context, id, from string, scope Scope) (merge *Merge, err error) {
	s, source, err := svc.m.FindPair(ctx, id, from)
	if err != nil {
		return nil, err
	} else if s == source {
		return nil, errdefs.Invalid.Errorf("sandbox %s cannot be merged into itself", from)
	}
	var present *snapshot.Manifest
	var merged sandbox.Merged
	err = svc.compare(ctx, from, scope, func(ctx context.Context, record sandbox.Record, use useTree) error {
		target := s.Record()
		merged = sandbox.Merged{Into: id, Scope: scope.key(record), At: time.Now().UTC(), Rollbacks: record.Rollbacks, IntoRollbacks: target.Rollbacks}
		present = saveForMerge(ctx, source)
		return svc.readBase(ctx, svc.mergeBase(target, record, scope), record, scope, use)
	}, func(ctx context.Context, c *Comparison) error {
		return svc.m.Visit(ctx, id, func(v sandbox.Visit) error {
			client, record := v.Guest, v.Record
			if merge, err = c.Merge(ctx, client.Tree(scope.in(record))); err != nil || len(merge.Conflicts) > 0 || len(merge.Changes) == 0 {
				return err
			}
			entry := history.Entry{Kind: history.Merge, Text: fmt.Sprint(from, " ", scope.in(record).Name)}
			return svc.history.Step(ctx, s, entry, func() error { return merge.Apply(ctx) })
		})
	})
	if present != nil {
		defer svc.m.Snapshots.Release(ctx, present.Ref())
		if merged.Snapshot = present.ID; err == nil && len(merge.Conflicts) == 0 {
			svc.noteMerge(context.WithoutCancel(ctx), source, merged)
		}
	}
	return merge, err
}

// useTree is given the older side of a comparison.
type useTree func(guest.Tree, vm.Machine) error

// compare keeps both sides open while then runs.
func (svc *Service) compare(ctx context.Context, id string, scope Scope, older func(context.Context, sandbox.Record, useTree) error, then func(context.Context, *Comparison) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, comparisonTimeout, errdefs.Unavailable.Errorf("the guests have not done their part in %s", comparisonTimeout))
	defer cancel()
	if err := errors.Join(CheckPatterns(scope.Exclude), guest.CheckPath("path", cmp.Or(scope.Path, "/"))); err != nil {
		return err
	}
	return svc.m.Visit(ctx, id, func(v sandbox.Visit) error {
		client, record := v.Guest, v.Record
		done, err := svc.comparing.Acquire(ctx, record.Tenant)
		if err != nil {
			return err
		}
		defer done()
		return older(ctx, record, func(old guest.Tree, machine vm.Machine) error {
			sides := Sides{Old: old, New: client.Tree(scope.in(record)), Exclude: scope.Exclude}
			sides.SameImage = machine.Image != "" && machine.Image == svc.m.MachineOf(record).Image
			c, err := Compare(ctx, sides)
			if err != nil {
				return fmt.Errorf("comparing %.300s: %w", scope.in(record).Name, err)
			}
			return then(ctx, c)
		})
	})
}

// readBase is read for the id of a snapshot that a sandbox holds.
func (svc *Service) readBase(ctx context.Context, base string, like sandbox.Record, scope Scope, use useTree) error {
	if base == "" {
		return errdefs.Conflict.Errorf("the snapshot that the changes of sandbox %s count from is not on this host", like.ID)
	}
	manifest, err := svc.m.Snapshots.AcquireID(base)
	if err != nil {
		return err
	}
	return svc.read(ctx, manifest, like, scope, use)
}

// read shows a held snapshot's files through a reader, and releases the hold. The reader counts against its owner's memory and
// CPU, as a build's VM does. Its link stays closed, and it is on no record, so a crash leaves it to be swept.
func (svc *Service) read(ctx context.Context, manifest *snapshot.Manifest, like sandbox.Record, scope Scope, use useTree) error {
	catalog, launcher, size := svc.m.Snapshots, svc.m.Launcher, vm.UseOf(manifest.Machine, like.Limits)
	defer catalog.Release(ctx, manifest.Ref())
	reservations, err := launcher.Admit(ctx, admission.Request{Owner: like.Tenant, Count: 1, Each: size, Wait: like.Wait})
	if err != nil {
		return fmt.Errorf("the VM that reads the snapshot to compare with: %w", err)
	}
	defer reservations[0].Release()
	origin, err := catalog.Origin(ctx, manifest, false, 1)
	if errors.Is(err, snapshot.ErrForeign) && !manifest.DiskSynced { // its disk would show changes that nobody made
		return errdefs.Conflict.Errorf("the snapshot to compare with may have files in its memory alone, and another VMM or CPU saved that: diff against a sandbox or a branch, or copy the files")
	} else if errors.Is(err, snapshot.ErrForeign) {
		origin, err = catalog.Origin(ctx, manifest, true, 1)
	}
	if err != nil {
		return err
	}
	origin.Limits = like.Limits
	inst, err := launcher.Start(ctx, reservations[0], size, origin)
	if err != nil {
		return err
	}
	defer inst.Discard(ctx, "its files have been read")
	if err := inst.Guest.Freeze(ctx); err != nil {
		return err
	}
	return use(inst.Guest.Tree(scope.in(like)), manifest.Machine)
}
