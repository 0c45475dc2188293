package migration

import (
	"context"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
)

// drainPasses is how often a drain looks again, for children that were forked meanwhile.
const drainPasses = 5

// Drained says what became of a node's sandboxes.
type Drained struct {
	Moved []string
	// Stayed are those that have failed, or need a volume or belong to a workspace. They are paused.
	Stayed []string
}

// Evacuate pauses this node's sandboxes and gives them to others, for as long as the node is draining.
func (m *Migrator) Evacuate(ctx context.Context) (drained Drained, err error) {
	m.draining.Lock()
	defer m.draining.Unlock()
	ctx = tenant.As(ctx, tenant.Admin)
	m.members.Heartbeat(ctx)
	var mu sync.Mutex
	note := func(list *[]string, id string) {
		mu.Lock()
		defer mu.Unlock()
		*list = append(*list, id)
	}
	for pass := 0; err == nil && pass < drainPasses && m.IsDraining(); pass++ {
		var group errgroup.Group
		group.SetLimit(transfersAtOnce)
		for _, members := range m.familiesBut(drained.Stayed) {
			group.Go(func() error {
				for _, s := range members {
					if moved, err := m.evict(ctx, s); err == nil && moved {
						note(&drained.Moved, s.ID)
					} else if err == nil {
						note(&drained.Stayed, s.ID)
					} else if !isGone(err) {
						return err
					}
				}
				return nil
			})
		}
		err = group.Wait()
	}
	return drained, err
}

// familiesBut puts the youngest first, so that a parent finds its children where it wakes.
func (m *Migrator) familiesBut(left []string) map[string][]*sandbox.Sandbox {
	all, families := m.Sandboxes.All(), map[string][]*sandbox.Sandbox{}
	slices.SortFunc(all, func(a, b *sandbox.Sandbox) int { return b.Record().CreatedAt.Compare(a.Record().CreatedAt) })
	for _, s := range all {
		if head := family(s.Record()); !slices.Contains(left, s.ID) {
			families[head] = append(families[head], s)
		}
	}
	return families
}

func (m *Migrator) evict(ctx context.Context, s *sandbox.Sandbox) (moved bool, err error) {
	if record := s.Record(); record.State == sandbox.Failed {
		return false, nil
	} else if to := m.successor(record, m.Snapshots.Platform(), m.Key); to != nil && !isPinned(record) {
		return true, m.migrate(ctx, s, to.Key)
	}
	if _, err := m.Sandboxes.Pause(ctx, s.ID); err != nil {
		return false, err
	}
	return false, m.Store(ctx, s.ID) // so that a node that comes later can take it over
}
