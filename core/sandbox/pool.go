package sandbox

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/forkd/forkd/core/errdefs"
)

// pool has the spares, by the id of their snapshot. Its lock is taken after any other.
type pool struct {
	m *Manager
	// due asks for a refill.
	due  chan struct{}
	stop func()
	// inUse spares the calls of a daemon that has no pool any look at it.
	inUse atomic.Bool

	mu     sync.Mutex
	spares map[string][]*spare
	// faults say why a snapshot has none.
	faults map[string]error
}

func newPool(m *Manager) *pool {
	return &pool{m: m, due: make(chan struct{}, 1), spares: map[string][]*spare{}, faults: map[string]error{}}
}

// take returns at most count spares, whose holds are then the caller's. It needs their seats.
func (p *pool) take(snapshotID string, like Record, count int) (taken []*spare) {
	p.mu.Lock()
	p.spares[snapshotID] = slices.DeleteFunc(p.spares[snapshotID], func(sp *spare) bool {
		suits := len(taken) < count && sp.suits(like)
		if suits {
			taken = append(taken, sp)
		}
		return suits
	})
	if len(p.spares[snapshotID]) == 0 {
		delete(p.spares, snapshotID)
	}
	p.mu.Unlock()
	for _, sp := range taken {
		sp.room.Release()
	}
	return taken
}

// remove discards one spare that is chosen, and reports whether there was any.
func (p *pool) remove(chosen func(sp *spare, place int) bool) bool {
	p.mu.Lock()
	for id, spares := range p.spares {
		for place, sp := range slices.Backward(spares) {
			if chosen(sp, place) {
				if p.spares[id] = slices.Delete(spares, place, place+1); len(spares) == 1 {
					delete(p.spares, id)
				}
				p.mu.Unlock()
				p.m.discard(sp)
				return true
			}
		}
	}
	p.mu.Unlock()
	return false
}

// giveWay makes the room that callers have been granted.
func (p *pool) giveWay() {
	for more := p.inUse.Load(); more && p.m.parts.Gate.IsOverdrawn(); {
		more = p.remove(func(*spare, int) bool { return true })
	}
}

// PoolStatus describes one snapshot's pool.
type PoolStatus struct {
	Tag         string
	Size, Ready int
	// Fault says why it is not being filled.
	Fault error
}

// Pools describes those that have a size, by tag.
func (m *Manager) Pools() (pools []PoolStatus) {
	wanted := m.parts.Snapshots.Pools(m.parts.PoolSize)
	m.pool.mu.Lock()
	defer m.pool.mu.Unlock()
	for id, pooled := range wanted {
		pools = append(pools, PoolStatus{pooled.Tag, pooled.Size, len(m.pool.spares[id]), m.pool.faults[id]})
	}
	slices.SortFunc(pools, func(a, b PoolStatus) int { return cmp.Compare(a.Tag, b.Tag) })
	return pools
}

// SetPoolSize says how many children of one of the administrator's snapshots to keep ready. It does not wait for them.
func (m *Manager) SetPoolSize(tag string, size int) (PoolStatus, error) {
	if limit := m.parts.Limits.Children; size < 0 || size > limit {
		return PoolStatus{}, errdefs.Invalid.Errorf("size is %d, and must be from 0 to %d (limits.children)", size, limit)
	}
	if err := m.parts.Snapshots.SetPoolSize(tag, size); err != nil {
		return PoolStatus{}, err
	}
	m.pool.wake()
	pools := append(m.Pools(), PoolStatus{Tag: tag})
	return pools[slices.IndexFunc(pools, func(found PoolStatus) bool { return found.Tag == tag })], nil
}
