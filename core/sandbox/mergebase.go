package sandbox

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/forkd/forkd/core/snapshot"
)

// maxMerges is how many of its latest merges into others a sandbox remembers.
const maxMerges = 64

// Ancestor is a sandbox that another descends from, and the snapshot at which their line left it.
type Ancestor struct {
	Sandbox string `json:"sandbox"`
	// Snapshot is empty if it has stayed on another node.
	Snapshot string `json:"snapshot,omitempty"`
}

// Merged is a merge of a sandbox into another. The next one between the two counts from Snapshot, which is the first one's.
type Merged struct {
	Into     string    `json:"into"`
	Scope    string    `json:"scope"`
	Snapshot string    `json:"snapshot"`
	At       time.Time `json:"at"`
	// Rollbacks and IntoRollbacks are each sandbox's count at the time. A later rollback may have undone the merge.
	Rollbacks     uint64 `json:"rollbacks"`
	IntoRollbacks uint64 `json:"into_rollbacks"`
}

func (scope Scope) key(source Record) string {
	path := scope.in(source)
	return fmt.Sprintf("%q %q %q", path.Dir, path.Name, scope.Exclude)
}

// ancestorsOfFork returns those that a fork of the source has beyond the source. They let it be merged when those between are gone.
func (m *Manager) ancestorsOfFork(source Record) []Ancestor {
	all := append(slices.Clone(source.Ancestors), Ancestor{source.ForkedFrom, source.Origin})
	return slices.DeleteFunc(all, func(a Ancestor) bool { return !m.Has(a.Sandbox) })
}

// leaveMergeBases is for a record that goes to another node, where those snapshots are not.
func (r *Record) leaveMergeBases() {
	r.Ancestors, r.Merges = slices.Clone(r.Ancestors), nil
	for i := range r.Ancestors {
		r.Ancestors[i].Snapshot = ""
	}
}

// mergeBase returns the id of the latest snapshot that two sandboxes have in common, or else that of the source's origin.
func (m *Manager) mergeBase(ctx context.Context, target, source Record, scope Scope) string {
	base, related := m.forkPoint(ctx, source, target.ID)
	if !related {
		base, related = m.forkPoint(ctx, target, source.ID)
	}
	if !related {
		base, related = source.Origin, source.Origin == target.Origin
	}
	// A merge between unrelated sandboxes brings only the source's own changes. Counted from it, a merge back would delete the rest.
	pairs := [][2]Record{{source, target}}
	if related {
		pairs = append(pairs, [2]Record{target, source})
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
func (m *Manager) forkPoint(ctx context.Context, record Record, ancestor string) (base string, found bool) {
	for {
		if record.ForkedFrom == ancestor {
			return record.Origin, true
		}
		if at := slices.IndexFunc(record.Ancestors, func(a Ancestor) bool { return a.Sandbox == ancestor }); at >= 0 {
			if base, found = record.Ancestors[at].Snapshot, true; base != "" {
				return base, true
			}
		}
		parent := m.findHere(ctx, record.ForkedFrom)
		if parent == nil {
			return base, found
		}
		record, _ = parent.current()
	}
}

// saveForMerge captures a merge's source before it is read, so that no later change of it can pass for merged.
// It returns nil if that fails, as at a quota. The base then stays where it was.
func (m *Manager) saveForMerge(ctx context.Context, id string) (present *snapshot.Manifest) {
	_, err := m.change(ctx, id, func(s *sandbox) (err error) {
		present, err = m.takePresent(ctx, s, false)
		return err
	})
	if err != nil {
		slog.Warn("saving the base of the next merge", "sandbox", id, "error", err)
	}
	return present
}

// noteMerge follows a merge that has succeeded, whatever becomes of this.
func (m *Manager) noteMerge(ctx context.Context, id string, merged Merged) {
	_, err := m.change(ctx, id, func(s *sandbox) error {
		if err := m.claim(ctx, s); err != nil {
			return err
		}
		record, inst := s.current()
		others := slices.DeleteFunc(slices.Clone(record.Merges), func(old Merged) bool {
			return (old.Into == merged.Into && old.Scope == merged.Scope) || !m.Has(old.Into)
		})
		record.Merges = append(others[max(0, len(others)+1-maxMerges):], merged)
		release, err := m.save(ctx, s, record, inst)
		if err == nil {
			release()
		}
		return err
	})
	if err != nil {
		slog.Warn("recording the base of the next merge", "sandbox", id, "error", err)
	}
}
