package admission

import (
	"context"
	"slices"
	"sync"

	"github.com/forkd/forkd/core/tenant"
)

// FairSemaphore bounds how much of some work is done at once. A free slot goes to the
// owner that has the fewest, and among equals to the one that has waited longest for one.
type FairSemaphore struct {
	size, perTenant int

	mu    sync.Mutex
	taken int
	held  map[string]int
	// lines has one for each owner that waits. The last that was served is at the end.
	lines []*line
}

type line struct {
	owner   string
	waiting []chan struct{}
}

// NewFairSemaphore returns size slots, of which a tenant can hold perTenant and the administrator all.
func NewFairSemaphore(size, perTenant int) *FairSemaphore {
	return &FairSemaphore{size: size, perTenant: perTenant, held: map[string]int{}}
}

// Acquire waits for a slot. done ends it, and is safe to repeat.
func (t *FairSemaphore) Acquire(ctx context.Context, owner string) (done func(), err error) {
	granted := make(chan struct{})
	t.mu.Lock()
	place := slices.IndexFunc(t.lines, func(l *line) bool { return l.owner == owner })
	if place < 0 {
		place, t.lines = len(t.lines), append(t.lines, &line{owner: owner})
	}
	own := t.lines[place]
	own.waiting = append(own.waiting, granted)
	t.dispatch()
	t.mu.Unlock()

	done = sync.OnceFunc(func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.giveBack(owner)
	})
	select {
	case <-granted:
		return done, nil
	case <-ctx.Done():
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if place := slices.Index(own.waiting, granted); place >= 0 {
		own.waiting = slices.Delete(own.waiting, place, place+1)
		t.dispatch()
	} else {
		t.giveBack(owner)
	}
	return nil, context.Cause(ctx)
}

func (t *FairSemaphore) giveBack(owner string) {
	t.taken--
	if t.held[owner]--; t.held[owner] == 0 {
		delete(t.held, owner)
	}
	t.dispatch()
}

func (t *FairSemaphore) dispatch() {
	for {
		t.lines = slices.DeleteFunc(t.lines, func(l *line) bool { return len(l.waiting) == 0 })
		best := -1
		for i, l := range t.lines {
			if t.isOpen(l.owner) && (best < 0 || t.held[l.owner] < t.held[t.lines[best].owner]) {
				best = i
			}
		}
		if best < 0 {
			return
		}
		served := t.lines[best]
		close(served.waiting[0])
		served.waiting = served.waiting[1:]
		t.taken++
		t.held[served.owner]++
		t.lines = append(slices.Delete(t.lines, best, best+1), served)
	}
}

func (t *FairSemaphore) isOpen(owner string) bool {
	return t.taken < t.size && (owner == tenant.Admin || t.held[owner] < t.perTenant)
}

// IsOpen reports whether an owner would get a slot at once.
func (t *FairSemaphore) IsOpen(owner string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.isOpen(owner)
}

// Load returns how many slots are taken, and how many there are.
func (t *FairSemaphore) Load() (taken, size int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.taken, t.size
}
