package sandbox

import (
	"context"
	"fmt"
	"log/slog"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/snapshot"
)

// checkpoint saves the sandbox as it is before a step, and returns the tag. It needs change.
func (m *Manager) checkpoint(ctx context.Context, s *sandbox, index int) (string, error) {
	record, _ := s.current()
	// A daemon that died before it had recorded the step has left the tag.
	naming := snapshot.Naming{Tag: fmt.Sprintf("checkpoint-%s-%d", record.ID, index), BranchedFrom: record.ID, Checkpoint: true, Replace: true}
	s.history.Sync()
	var err error
	var b *snapshot.Branch
	var manifest *snapshot.Manifest
	if record.State == Paused {
		_, err = m.branchPaused(ctx, s, naming, false)
	} else if b, err = m.beginBranch(ctx, s, snapshot.BranchOptions{Naming: naming, Flushed: s.flush(ctx)}); err == nil {
		if manifest, err = m.finishBranch(context.WithoutCancel(ctx), s, b, false); err == nil {
			m.parts.Snapshots.Release(ctx, manifest.Hold())
		}
	}
	if err != nil {
		return "", fmt.Errorf("nothing was run, since the checkpoint before it failed (set checkpoints to false to go on without): %w", err)
	}
	return naming.Tag, nil
}

// thinCheckpoints deletes those that are over the sandbox's budget. It needs change.
func (m *Manager) thinCheckpoints(ctx context.Context, s *sandbox) {
	record, _ := s.current()
	dropped := s.history.Thin(record.Checkpoints, func(tag string) bool { return m.hasTag(ctx, s, tag) })
	if len(dropped) == 0 {
		return
	}
	err := m.parts.Snapshots.DeleteCheckpoints(ctx, func(sandbox, tag string) bool { return sandbox == record.ID && slices.Contains(dropped, tag) })
	if err != nil {
		slog.Warn("deleting old checkpoints", "sandbox", record.ID, "error", err)
	}
}

// UndoSpec says how far to go back.
type UndoSpec struct {
	// Before is a step's index. If it is 0, Steps counts back from the guest's present.
	Before, Steps int
}

// Undo gives a sandbox the memory and disk that it had before a step.
func (m *Manager) Undo(ctx context.Context, id string, spec UndoSpec) (Status, error) {
	return m.change(ctx, id, func(s *sandbox) error {
		entry, err := m.findCheckpoint(ctx, s, spec, "undone")
		if err != nil {
			return err
		}
		return m.rollback(ctx, s, entry.Checkpoint)
	})
}

// findCheckpoint returns a step that still has its checkpoint. purpose completes "cannot be". It needs change.
func (m *Manager) findCheckpoint(ctx context.Context, s *sandbox, spec UndoSpec, purpose string) (*history.Entry, error) {
	timeline, err := s.history.Read()
	if err != nil {
		return nil, err
	}
	entry, err := spec.choose(timeline)
	if err != nil {
		return nil, err
	} else if entry.Checkpoint == "" {
		return nil, errdefs.Conflict.Errorf("step %d cannot be %s: it ran while the sandbox had no checkpoints", entry.Index, purpose)
	} else if !m.hasTag(ctx, s, entry.Checkpoint) {
		return nil, errdefs.Conflict.Errorf("step %d cannot be %s: its checkpoint was thinned out or deleted; the history shows those that are left", entry.Index, purpose)
	}
	return entry, nil
}

func (spec UndoSpec) choose(timeline history.Timeline) (*history.Entry, error) {
	if spec.Before != 0 && spec.Steps != 0 {
		return nil, errdefs.Invalid.Errorf("give only one of steps and before")
	} else if entry := timeline.Find(spec.Before); entry != nil {
		return entry, nil
	} else if spec.Before != 0 {
		return nil, errdefs.NotFound.Errorf("step %d not found in the history", spec.Before)
	}
	line, steps := timeline.Line(), max(spec.Steps, 1)
	if steps > len(line) {
		return nil, errdefs.Conflict.Errorf("steps is %d, and the history has %d to undo", steps, len(line))
	}
	return line[steps-1], nil
}
