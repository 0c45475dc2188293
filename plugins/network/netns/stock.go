package netns

import (
	"cmp"
	"log/slog"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

const (
	stockSize = 4
	// refillDelay gives the spawn that took a slot a head start.
	refillDelay = 100 * time.Millisecond
	// removalTimeout bounds the wait for the kernel to remove the last veths.
	removalTimeout = 3 * time.Second
)

// stock keeps a few slots ready. It prefers its oldest ones, so that a host
// whose sandboxes have all gone has the very devices that it had before.
type stock struct {
	outside *firewall.Host
	uplinks *uplinks
	// working counts what runs in the background.
	working sync.WaitGroup
	made    atomic.Uint64

	mu        sync.Mutex
	ready     []*slot
	refilling bool // a refill is due or under way
	closed    bool
}

func newStock(outside *firewall.Host, uplinks *uplinks) *stock {
	s := &stock{outside: outside, uplinks: uplinks}
	s.refillIfLow()
	return s
}

// refillIfLow leaves a few slots' places empty, since those that are out may soon come back. The caller holds mu, or the only reference.
func (s *stock) refillIfLow() {
	if !s.refilling && len(s.ready) < stockSize/2 {
		s.refilling = true
		time.AfterFunc(refillDelay, func() { s.inBackground(s.fill) })
	}
}

// inBackground reports false, and does nothing, once the stock is closed.
func (s *stock) inBackground(work func()) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.working.Go(work)
	}
	return !s.closed
}

func (s *stock) take() (*slot, error) {
	if ready := s.takeOldest(); ready != nil {
		return ready, nil
	}
	return s.build()
}

func (s *stock) takeOldest() (oldest *slot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.ready) > 0 {
		oldest = s.ready[0]
		s.ready = slices.Delete(s.ready, 0, 1)
	}
	s.refillIfLow()
	return oldest
}

func (s *stock) build() (*slot, error) {
	built, err := newSlot(s.outside, s.uplinks)
	if err == nil {
		built.age = s.made.Add(1)
	}
	return built, err
}

// wants reports whether a slot of that age would be kept.
func (s *stock) wants(age uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.closed && (len(s.ready) < stockSize || age < s.ready[stockSize-1].age)
}

// fill stops at a failure. The next spawn meets and reports it, and starts another try.
func (s *stock) fill() {
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.refilling = false
	}()
	for s.wants(math.MaxUint64) {
		built, err := s.build()
		if err != nil {
			slog.Warn("preparing a network slot", "error", err)
			return
		}
		s.shelve(built)
	}
}

func (s *stock) shelve(ready *slot) {
	s.mu.Lock()
	s.ready = append(s.ready, ready)
	slices.SortFunc(s.ready, func(a, b *slot) int { return cmp.Compare(a.age, b.age) })
	surplus := slices.Clone(s.ready[min(stockSize, len(s.ready)):])
	s.ready = s.ready[:len(s.ready)-len(surplus)]
	s.mu.Unlock()
	for _, youngest := range surplus {
		youngest.destroy()
	}
}

// giveBack returns at once. A slot that was adopted has no age, and is not kept.
func (s *stock) giveBack(used *slot) {
	recycle := func() {
		if used.age != 0 && s.wants(used.age) && used.reset(s.outside) == nil {
			s.shelve(used)
		} else {
			used.destroy()
		}
	}
	if !s.inBackground(recycle) {
		used.destroy()
	}
}

// close returns when the host is rid of the slots.
func (s *stock) close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.working.Wait()
	for _, ready := range s.ready {
		s.working.Go(ready.destroy)
	}
	s.working.Wait()
	for began := time.Now(); s.uplinks.remain() && time.Since(began) < removalTimeout; {
		time.Sleep(5 * time.Millisecond)
	}
	s.uplinks.close()
}
