package sandbox

import (
	"context"
	"log/slog"
	"time"

	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
)

// BranchRequest says how to save a sandbox under a tag.
type BranchRequest struct {
	// Tag is made up if it is empty.
	Tag    string
	Labels map[string]string
	// TTL is 0 for a snapshot that stays until it is deleted.
	TTL  time.Duration
	Full bool
	// Replace takes the tag from a snapshot that has it.
	Replace bool
	// Background returns once the source runs again, with a snapshot that is still being written.
	Background bool
	// ParentTag, if set, must be the tag that the sandbox was spawned from.
	ParentTag string
}

// Branch saves a sandbox as a durable snapshot. The sandbox carries on as it was.
func (m *Manager) Branch(ctx context.Context, id string, request BranchRequest) (snapshot.Summary, error) {
	naming := snapshot.Naming{Tag: request.Tag, Labels: request.Labels, Replace: request.Replace}
	if naming.Tag == "" {
		naming.Tag = ident.New("branch")
	}
	if request.TTL > 0 {
		naming.ExpiresAt = time.Now().UTC().Add(request.TTL)
	}
	s, err := m.Find(ctx, id)
	if err != nil {
		return snapshot.Summary{}, err
	} else if spawnedFrom := s.Record().SnapshotTag; request.ParentTag != "" && request.ParentTag != spawnedFrom {
		return snapshot.Summary{}, errdefs.Invalid.Errorf("parent_tag is %.80q, and sandbox %s was spawned from %q", request.ParentTag, id, spawnedFrom)
	}
	type answer struct {
		summary snapshot.Summary
		err     error
	}
	// The operation outlasts this call if the snapshot is written in the background. The first answer counts.
	answers := make(chan answer, 2)
	var early func(snapshot.Summary)
	if request.Background {
		early = func(summary snapshot.Summary) { answers <- answer{summary, nil} }
	}
	go func() {
		var summary snapshot.Summary
		err := s.Operate(ctx, func(ctx context.Context, op *Operation) (err error) {
			saved := op.announceBranch(naming.Tag)
			if summary, err = op.save(ctx, naming, request.Full, early); err == nil {
				saved()
			}
			return err
		})
		answers <- answer{summary, err}
	}()
	first := <-answers
	return first.summary, first.err
}

func (op *Operation) announceBranch(tag string) (saved func()) {
	var all []func()
	for _, h := range op.m.hooks {
		if h.Branching != nil {
			all = append(all, h.Branching(op.Sandbox, tag))
		}
	}
	return func() {
		for _, each := range all {
			each()
		}
	}
}

// SaveAs gives the sandbox's present a tag. A paused one stays asleep.
func (op *Operation) SaveAs(ctx context.Context, naming snapshot.Naming) error {
	_, err := op.save(ctx, naming, false, nil)
	return err
}

// save calls early, if that is set, when the guest runs again. A failure after that stays listed under the tag.
func (op *Operation) save(ctx context.Context, naming snapshot.Naming, full bool, early func(snapshot.Summary)) (summary snapshot.Summary, err error) {
	if op.Record().State == Paused {
		return op.nameHead(ctx, naming, full)
	}
	c, err := op.capture(ctx, snapshot.BranchOptions{Naming: naming, Full: full, Flushed: op.flush(ctx)})
	if err != nil {
		return summary, err
	} else if early != nil {
		early(c.branch.Summary())
	}
	ctx = context.WithoutCancel(ctx) // from here on it is seen through, whatever becomes of the caller
	manifest, err := op.advance(ctx, c)
	if err != nil && early != nil {
		slog.Warn("a branch has failed", "sandbox", op.ID, "tag", naming.Tag, "error", err)
		c.close(ctx, err)
		return summary, err
	} else if c.close(ctx, nil); err != nil {
		return summary, err
	}
	defer op.m.Snapshots.Release(ctx, manifest.Ref())
	return op.m.Snapshots.Summarize(manifest), nil
}

// nameHead names what is on disk already.
func (op *Operation) nameHead(ctx context.Context, naming snapshot.Naming, full bool) (snapshot.Summary, error) {
	head, err := op.head(ctx)
	if err != nil {
		return snapshot.Summary{}, err
	}
	defer op.m.Snapshots.Release(ctx, head.Ref())
	naming.BranchedFrom = op.ID
	summary, err := op.m.Snapshots.Name(op.AsOwner(ctx), head, naming, full)
	if err == nil {
		_ = op.LockRecord(ctx, func(e *Editor) error {
			record := op.Record()
			record.Branches++
			e.set(record, nil) // the count is stored with the next change
			return nil
		})
	}
	return summary, err
}
