package vm

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/vm/cgroup"
)

const (
	// spareLife is how long a spare VMM waits for a guest.
	spareLife = 45 * time.Second
	// MaxRestockDelay bounds how long after a batch its spares are replaced.
	MaxRestockDelay = 3 * time.Second
)

// spareVMMs are empty VMMs with their jails, cgroups and links, which can take any snapshot.
// Each restore leaves one behind for the next, so their number follows the demand.
type spareVMMs struct {
	launcher *Launcher
	working  sync.WaitGroup

	mu        sync.Mutex
	ready     []*spare
	launching int
	closed    bool
}

// spareKind is what is fixed at a VMM's launch.
type spareKind struct {
	limits cgroup.Limits
	rates  Rates
}

type spare struct {
	id   string
	kind spareKind
}

// take returns the newest, so that those beyond the demand expire, or "" if there is none.
func (s *spareVMMs) take(kind spareKind) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, found := range slices.Backward(s.ready) {
		if found.kind == kind {
			s.ready = slices.Delete(s.ready, i, i+1)
			return found.id
		}
	}
	return ""
}

// restock follows a batch. It waits as long as that took, so that the children's first calls have the CPUs.
func (s *spareVMMs) restock(kind spareKind, count int, took time.Duration) {
	time.AfterFunc(min(took, MaxRestockDelay), func() {
		if s.launcher.IsBusy() { // those starts will ask in their turn
			return
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		for ; count > 0 && !s.closed && len(s.ready)+s.launching < s.launcher.MaxSpares; count-- {
			s.launching++
			s.working.Go(func() { s.add(kind) })
		}
	})
}

func (s *spareVMMs) add(kind spareKind) {
	ctx, cancel := uninterrupted(context.Background())
	defer cancel()
	id, err := s.launcher.homes.create(kind.limits)
	if err == nil {
		err = s.launcher.launchVMM(ctx, id, kind.rates)
	}
	if err != nil { // a start that needs it will meet the same error, and report it
		slog.Debug("launching a spare VMM", "error", errors.Join(err, s.launcher.Remove(ctx, id, nil)))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.launching--; err == nil {
		added := &spare{id, kind}
		s.ready = append(s.ready, added)
		time.AfterFunc(spareLife, func() { s.discard(func(other *spare) bool { return other == added && !s.closed }) })
	}
}

// discard reports whether any was chosen. A failure to remove one is retried.
func (s *spareVMMs) discard(chosen func(*spare) bool) (found bool) {
	var removing sync.WaitGroup
	defer removing.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ready = slices.DeleteFunc(s.ready, func(each *spare) bool {
		if !chosen(each) {
			return false
		}
		found = true
		removing.Add(1)
		s.working.Go(func() {
			defer removing.Done()
			_ = s.launcher.Remove(context.Background(), each.id, nil)
		})
		return true
	})
	return found
}

func (s *spareVMMs) discardAll() bool { return s.discard(func(*spare) bool { return true }) }

func (s *spareVMMs) close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.working.Wait()
	s.discardAll()
}
