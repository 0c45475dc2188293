package history

import (
	"context"
	"log/slog"
	"math"
	"regexp"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
)

// thin deletes the checkpoints that are over the sandbox's budget.
func (svc *Service) thin(ctx context.Context, s *sandbox.Sandbox) {
	record := s.Record()
	dropped := svc.Of(s).Thin(record.Checkpoints, func(tag string) bool { return svc.hasTag(ctx, s, tag) })
	if len(dropped) == 0 {
		return
	}
	err := svc.m.Snapshots.DeleteCheckpoints(ctx, func(owner, tag string) bool { return owner == record.ID && slices.Contains(dropped, tag) })
	if err != nil {
		slog.Warn("deleting old checkpoints", "sandbox", record.ID, "error", err)
	}
}

// Target says how far back an undo goes.
type Target struct {
	// Before is a step's index. If it is 0, Steps counts back from the guest's present.
	Before, Steps int
}

// Undo gives a sandbox the memory and disk that it had before a step.
func (svc *Service) Undo(ctx context.Context, id string, target Target) (sandbox.Status, error) {
	return svc.m.Operate(ctx, id, func(ctx context.Context, op *sandbox.Operation) error {
		entry, err := svc.findCheckpoint(ctx, op.Sandbox, target, "undone")
		if err != nil {
			return err
		}
		return op.Rollback(ctx, entry.Checkpoint)
	})
}

// findCheckpoint returns a step that still has its checkpoint. purpose completes "cannot be".
func (svc *Service) findCheckpoint(ctx context.Context, s *sandbox.Sandbox, target Target, purpose string) (*Entry, error) {
	timeline, err := svc.Of(s).Read()
	if err != nil {
		return nil, err
	}
	entry, err := target.choose(timeline)
	if err != nil {
		return nil, err
	} else if entry.Checkpoint == "" {
		return nil, errdefs.Conflict.Errorf("step %d cannot be %s: it ran while the sandbox had no checkpoints", entry.Index, purpose)
	} else if !svc.hasTag(ctx, s, entry.Checkpoint) {
		return nil, errdefs.Conflict.Errorf("step %d cannot be %s: its checkpoint was thinned out or deleted; the history shows those that are left", entry.Index, purpose)
	}
	return entry, nil
}

func (target Target) choose(timeline Timeline) (*Entry, error) {
	if target.Before != 0 && target.Steps != 0 {
		return nil, errdefs.Invalid.Errorf("give only one of steps and before")
	} else if entry := timeline.Find(target.Before); entry != nil {
		return entry, nil
	} else if target.Before != 0 {
		return nil, errdefs.NotFound.Errorf("step %d not found in the history", target.Before)
	}
	line, steps := timeline.Line(), max(target.Steps, 1)
	if steps > len(line) {
		return nil, errdefs.Conflict.Errorf("steps is %d, and the history has %d to undo", steps, len(line))
	}
	return line[steps-1], nil
}

// ForkAt makes a fork's request start from the checkpoint before a step. With 0 it starts from the present.
func (svc *Service) ForkAt(step int, request sandbox.Request) sandbox.Request {
	if step != 0 {
		request.From = func(ctx context.Context, source *sandbox.Operation, child *sandbox.Record) (*snapshot.Manifest, error) {
			entry, err := svc.findCheckpoint(ctx, source.Sandbox, Target{Before: step}, "forked from")
			if err != nil {
				return nil, err
			}
			child.ForkedAfter = entry.After
			return svc.m.Snapshots.Acquire(source.AsOwner(ctx), entry.Checkpoint)
		}
	}
	return request
}

var checkpointTag = regexp.MustCompile(`^checkpoint-(sb-[0-9a-f]+)-\d+$`)

// OwnerOfCheckpoint returns the sandbox that a tag names, if it has the form of a checkpoint's.
func OwnerOfCheckpoint(tag string) string {
	if found := checkpointTag.FindStringSubmatch(tag); found != nil {
		return found[1]
	}
	return ""
}

type checkpoint struct {
	index int
	tag   string
}

// Thin returns the tags of the checkpoints that are over the budget, and forgets them. The newer
// half of the budget goes to the last steps. The rest are the first, and ones ever further apart.
func (l *Log) Thin(budget int, exists func(tag string) bool) (dropped []string) {
	defer l.lock()()
	l.checkpoints = slices.DeleteFunc(l.checkpoints, func(c checkpoint) bool { return !exists(c.tag) })
	for len(l.checkpoints) > budget {
		at := leastMissed(l.checkpoints, (budget+1)/2)
		dropped = append(dropped, l.checkpoints[at].tag)
		l.checkpoints = slices.Delete(l.checkpoints, at, at+1)
	}
	return dropped
}

// leastMissed chooses, from all but the newest, the one that leaves the smallest gap for its age.
func leastMissed(all []checkpoint, newest int) (chosen int) {
	least, now := math.Inf(1), all[len(all)-1].index
	for i := 1; i < len(all)-max(newest, 1); i++ {
		if loss := float64(all[i+1].index-all[i-1].index) / float64(now-all[i].index); loss < least {
			least, chosen = loss, i
		}
	}
	return chosen
}
