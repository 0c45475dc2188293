package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/recipe"
	"github.com/forkd/forkd/core/vm"
)

// recipeLimit bounds a recipe in a sandbox, whose files may have been changed so that it never ends.
const recipeLimit = 10 * time.Minute

// Restart boots a sandbox from its own disk, whatever its state.
func (m *Manager) Restart(ctx context.Context, id string) (Status, error) {
	return m.change(ctx, id, func(s *sandbox) error {
		ctx, done := s.untilKilled(ctx)
		defer done()
		return m.restart(ctx, s)
	})
}

func (m *Manager) restart(ctx context.Context, s *sandbox) (err error) {
	s.setLeaving(true)
	defer s.setLeaving(false)
	defer s.settleSeat()
	record, inst := s.current()
	var synced bool
	if inst != nil {
		// Stopped, so that it acknowledges no write that the new guest would lack.
		if synced, err = inst.PauseFlushed(ctx, inst.Flush(ctx)); err != nil {
			return err
		}
		defer func() {
			if err != nil {
				err = errors.Join(err, inst.Resume(ctx))
			}
		}()
	}
	var disk *snapshot.Manifest
	if record.State != Paused {
		disk, err = m.parts.Snapshots.SaveDisk(s.asOwner(ctx), m.parts.Runner, record.Instance, record.Head.Snapshot, record.plainEnv(), synced)
	}
	// A power cut takes a disk to which nothing was flushed.
	if record.State == Paused || (record.State == Failed && errors.Is(err, vm.ErrNoDisk)) {
		disk, err = m.diskOfHead(ctx, s)
	}
	if err != nil {
		return err
	} else if record.State == Failed { // whatever it boots from, its latest writes are lost
		disk = new(*disk)
		disk.DiskSynced = false
	}
	return m.replace(ctx, s, disk, restarting)
}

// diskOfHead returns it held. Even after a flush, the memory has what programs wrote in the last moment. It needs change.
func (m *Manager) diskOfHead(ctx context.Context, s *sandbox) (*snapshot.Manifest, error) {
	head, err := m.takeHead(ctx, s)
	if err != nil {
		return nil, err
	}
	defer m.parts.Snapshots.Release(ctx, head.Hold())
	record, _ := s.current()
	if err := m.seatFor(ctx, s, record); err != nil {
		return nil, err
	}
	return m.parts.Snapshots.RecoverFiles(s.asOwner(ctx), m.parts.Runner, head, record.Limits)
}

// finishBoot runs the snapshot's recipe in a guest that has booted, and returns what its user must be told.
// A recipe that fails is no reason to keep users from their files.
func finishBoot(ctx context.Context, inst *vm.Instance, manifest *snapshot.Manifest, identity guest.Identity) (warning string, err error) {
	var warnings []string
	if !manifest.DiskSynced {
		warnings = append(warnings, "it was booted from a disk that may be behind: the guest had not flushed its latest writes")
	}
	if !manifest.Recipe.Complete {
		warnings = append(warnings, snapshot.RecipeUnknown)
	}
	if !manifest.Recipe.IsEmpty() {
		limited, cancel := context.WithTimeoutCause(ctx, recipeLimit, fmt.Errorf("that took more than %s", recipeLimit))
		defer cancel()
		if err := (recipe.Runner{Guest: inst.Guest}).Run(limited, manifest.Recipe); err != nil {
			warnings = append(warnings, fmt.Sprintf("its template was not started again: %v", err))
		}
		err = inst.Renew(ctx, identity) // as in a child of the template, whose warm may have set a seed
	}
	return strings.Join(warnings, "; "), cmp.Or(context.Cause(ctx), err)
}
