package changes

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
)

// maxMerges is how many of its latest merges into others a sandbox remembers.
const maxMerges = 64

func (scope Scope) key(source sandbox.Record) string {
	path := scope.in(source)
	return fmt.Sprintf("%q %q %q", path.Dir, path.Name, scope.Exclude)
}

// noteAncestors gives a fork those that it has beyond its source. They let it be merged when those between are gone.
func (svc *Service) noteAncestors(s *sandbox.Sandbox, child *sandbox.Record) {
	source := s.Record()
	all := append(slices.Clone(source.Ancestors), sandbox.Ancestor{Sandbox: source.ForkedFrom, Snapshot: source.Origin})
	child.Ancestors = slices.DeleteFunc(all, func(a sandbox.Ancestor) bool { return !svc.m.Has(a.Sandbox) })
}

// mergeBase returns the id of the latest snapshot that two sandboxes have in common, or else that of the source's origin.
func (svc *Service) mergeBase(target, source sandbox.Record, scope Scope) string {
	base, related := svc.forkPoint(source, target.ID)
	if !related {
		base, related = svc.forkPoint(target, source.ID)
	}
	if !related {
		base, related = source.Origin, source.Origin == target.Origin
	}
	// A merge between unrelated sandboxes brings only the source's own changes. Counted from it, a merge back would delete the rest.
	pairs := [][2]sandbox.Record{{source, target}}
	if related {
		pairs = append(pairs, [2]sandbox.Record{target, source})
	}
	var latest time.Time
	for _, pair := range pairs {
		for _, merged := range pair[0].Merges {
			holds := merged.Into == pair[1].ID && merged.Rollbacks == pair[0].Rollbacks && merged.IntoRollbacks == pair[1].Rollbacks
			if holds && merged.Scope == scope.key(source) && merged.At.After(latest) {
				base, latest = merged.Snapshot, merged.At
			}
		}
	}
	return base
}

// forkPoint returns the snapshot at which a sandbox's line left an ancestor.
func (svc *Service) forkPoint(record sandbox.Record, ancestor string) (base string, found bool) {
	for {
		if record.ForkedFrom == ancestor {
			return record.Origin, true
		}
		if at := slices.IndexFunc(record.Ancestors, func(a sandbox.Ancestor) bool { return a.Sandbox == ancestor }); at >= 0 {
			if base, found = record.Ancestors[at].Snapshot, true; base != "" {
				return base, true
			}
		}
		parent := svc.m.Lookup(record.ForkedFrom)
		if parent == nil {
			return base, found
		}
		record = parent.Record()
	}
}

// saveForMerge captures a merge's source before it is read, so that no later change of it can pass for merged.
// It returns nil if that fails, as at a quota. The base then stays where it was.
func saveForMerge(ctx context.Context, source *sandbox.Sandbox) *snapshot.Manifest {
	present, err := presentOf(ctx, source)
	if err != nil {
		slog.Warn("saving the base of the next merge", "sandbox", source.ID, "error", err)
	}
	return present
}

// presentOf returns it held.
func presentOf(ctx context.Context, s *sandbox.Sandbox) (present *snapshot.Manifest, err error) {
	err = s.Operate(ctx, func(ctx context.Context, op *sandbox.Operation) (err error) {
		present, err = op.Present(ctx, false)
		return err
	})
	return present, err
}

// noteMerge follows a merge that has succeeded, whatever becomes of this.
func (svc *Service) noteMerge(ctx context.Context, source *sandbox.Sandbox, merged sandbox.Merged) {
	err := source.Edit(ctx, func(record *sandbox.Record) error {
		others := slices.DeleteFunc(slices.Clone(record.Merges), func(old sandbox.Merged) bool {
			return (old.Into == merged.Into && old.Scope == merged.Scope) || !svc.m.Has(old.Into)
		})
		record.Merges = append(others[max(0, len(others)+1-maxMerges):], merged)
		return nil
	})
	if err != nil {
		slog.Warn("recording the base of the next merge", "sandbox", source.ID, "error", err)
	}
}
