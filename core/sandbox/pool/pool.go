// Package pool keeps warm VMs of chosen snapshots, so that a spawn only has to check one out.
package pool

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
)

// Pool has the warm VMs, by the id of their snapshot. Its lock is taken after any other.
type Pool struct {
	m *sandbox.Manager
	// usualSize is that of the default snapshot's pool, unless it has its own. Under config.AutoPool, demand sizes every snapshot's.
	usualSize int
	demand    demand
	// due asks for a refill.
	due     chan struct{}
	stop    context.CancelFunc
	working sync.WaitGroup

	mu   sync.Mutex
	warm map[string][]*warmVM
	// faults say why a snapshot has none.
	faults map[string]error
}

// New returns a pool that begins to fill once the sandboxes are recovered.
func New(m *sandbox.Manager, usualSize int) *Pool {
	p := &Pool{m: m, usualSize: usualSize, due: make(chan struct{}, 1), warm: map[string][]*warmVM{}, faults: map[string]error{}}
	p.demand.recent, p.demand.shrunk = map[string]*usage{}, p.Refill
	if p.demand.most = maxWarm; !m.Backends.Storage.Info.GetSharesBlocks() {
		p.demand.most = maxCopied
	}
	m.Snapshots.BeforeDelete(p.drop)
	var ctx context.Context
	ctx, p.stop = context.WithCancel(tenant.As(context.Background(), tenant.Admin))
	m.Launcher.Pool, m.TakeWarm = p, p.take
	m.Register(sandbox.Hooks{Recovered: func(context.Context) {
		p.working.Go(func() { p.watchSnapshots(ctx) })
		p.working.Go(func() { p.keepFull(ctx) })
	}})
	return p
}

// Close removes the warm VMs.
func (p *Pool) Close() {
	p.stop()
	p.working.Wait()
	p.trim(nil)
}

// wanted returns the pools that have a size, by the id of their snapshot.
func (p *Pool) wanted() map[string]snapshot.Pooled {
	return p.m.Snapshots.Pools(func(id string, named snapshot.Naming) int {
		if p.usualSize == config.AutoPool {
			return p.demand.sizeOf(id)
		} else if named.Owner == tenant.Admin && named.Tag == label.DefaultTag {
			return p.usualSize
		}
		return 0
	})
}

func (p *Pool) take(of *snapshot.Manifest, like sandbox.Record, count int) []sandbox.WarmVM {
	taken := p.takeReady(of.ID, like, count)
	// A fork's snapshot is new each time. A tenant's own would run outside its quota.
	if p.usualSize == config.AutoPool && of.Owner == tenant.Admin && like.ForkedFrom == "" && canBeWarm(like) {
		var free int64
		if len(taken) < count {
			free = p.m.Launcher.Controller.Capacity().FreeBytes
		}
		p.demand.note(of.ID, count, count-len(taken), free)
	}
	return taken
}

func (p *Pool) takeReady(snapshotID string, like sandbox.Record, count int) (taken []sandbox.WarmVM) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.warm[snapshotID] = slices.DeleteFunc(p.warm[snapshotID], func(w *warmVM) bool {
		suits := len(taken) < count && w.suits(like)
		if suits {
			w.Instance.Vacate() // the caller has a reservation for it
			taken = append(taken, w.WarmVM)
		}
		return suits
	})
	if len(p.warm[snapshotID]) == 0 {
		delete(p.warm, snapshotID)
	}
	return taken
}

// remove discards one warm VM that is chosen, and reports whether there was any.
func (p *Pool) remove(chosen func(w *warmVM, place int) bool) bool {
	p.mu.Lock()
	for id, all := range p.warm {
		for place, w := range slices.Backward(all) {
			if chosen(w, place) {
				if p.warm[id] = slices.Delete(all, place, place+1); len(all) == 1 {
					delete(p.warm, id)
				}
				p.mu.Unlock()
				p.discard(w)
				return true
			}
		}
	}
	p.mu.Unlock()
	return false
}

func (p *Pool) removeAll(chosen func(w *warmVM, place int) bool) {
	for more := true; more; {
		more = p.remove(chosen)
	}
}

// drop removes a snapshot's warm VMs.
func (p *Pool) drop(snapshotID string) {
	p.demand.forget(snapshotID)
	p.removeAll(func(w *warmVM, _ int) bool { return w.Snapshot.ID == snapshotID })
}

// GiveWay frees the capacity that callers have been granted.
func (p *Pool) GiveWay() {
	for more := true; more && p.m.Launcher.Controller.IsOverdrawn(); {
		more = p.remove(func(*warmVM, int) bool { return true })
	}
}

// Status describes one snapshot's pool.
type Status struct {
	Tag         string
	Size, Ready int
	// Fault says why it is not being filled.
	Fault error
}

// List describes those that have a size, by tag.
func (p *Pool) List() (pools []Status) {
	wanted := p.wanted()
	p.mu.Lock()
	defer p.mu.Unlock()
	for id, pooled := range wanted {
		pools = append(pools, Status{pooled.Tag, pooled.Size, len(p.warm[id]), p.faults[id]})
	}
	slices.SortFunc(pools, func(a, b Status) int { return cmp.Compare(a.Tag, b.Tag) })
	return pools
}

// SetSize says how many children of one of the administrator's snapshots to keep ready. It does not wait for them.
func (p *Pool) SetSize(tag string, size int) (Status, error) {
	if limit := p.m.Limits.Children; size < 0 || size > limit {
		return Status{}, errdefs.Invalid.Errorf("size is %d, and must be from 0 to %d (limits.children)", size, limit)
	}
	if err := p.m.Snapshots.SetPoolSize(tag, size); err != nil {
		return Status{}, err
	}
	p.Refill()
	pools := append(p.List(), Status{Tag: tag})
	return pools[slices.IndexFunc(pools, func(found Status) bool { return found.Tag == tag })], nil
}
