package netns

import (
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

const (
	stockSize = 4
	// stockLinger is how long the slots beyond stockSize are kept for the next batch.
	stockLinger = 2 * time.Minute
	// refillDelay gives the spawn that took a slot a head start.
	refillDelay = 100 * time.Millisecond
	// removalTimeout bounds the wait for the kernel to remove the last veths.
	removalTimeout = 3 * time.Second
)

// stock keeps slots ready: a few new ones, and those that were given back lately. None of them has ever carried a packet.
type stock struct {
	outside *firewall.Host
	uplinks *uplinks
	linger  time.Duration
	// working counts what runs in the background.
	working sync.WaitGroup
	// out counts the slots that have a guest, and so may come to need an address.
	out atomic.Int64

	mu sync.Mutex
	// ready has the newest last, which is taken first, so that the others can expire.
	ready []stocked
	// Each of these says that the work is due or under way.
	refilling, trimming bool
	closed              bool
}

type stocked struct {
	*slot
	since time.Time
}

func newStock(outside *firewall.Host, uplinks *uplinks, linger time.Duration) *stock {
	s := &stock{outside: outside, uplinks: uplinks, linger: linger}
	s.plan()
	return s
}

// plan leaves a few slots' places empty, since those that are out may soon come back. The caller holds mu, or the only reference.
func (s *stock) plan() {
	if !s.refilling && len(s.ready) < stockSize/2 {
		s.refilling = true
		time.AfterFunc(refillDelay, func() { s.inBackground(s.fill) })
	}
	if !s.trimming && len(s.ready) > stockSize {
		s.trimming = true
		time.AfterFunc(s.linger+s.linger/8-time.Since(s.ready[0].since), func() { s.inBackground(s.trim) })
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

func (s *stock) take() (taken *slot, err error) {
	if s.out.Add(1) > int64(s.uplinks.capacity()) {
		err = s.uplinks.errFull()
	} else if taken = s.takeReady(); taken == nil {
		taken, err = newSlot(s.outside, s.uplinks)
	}
	if err != nil {
		s.out.Add(-1)
	}
	return taken, err
}

func (s *stock) takeReady() (newest *slot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := len(s.ready) - 1; last >= 0 {
		newest = s.ready[last].slot
		s.ready = slices.Delete(s.ready, last, last+1)
	}
	s.plan()
	return newest
}

func (s *stock) isLow() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.closed && len(s.ready) < stockSize
}

// fill stops at a failure. The next spawn meets and reports it, and starts another try.
func (s *stock) fill() {
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.refilling = false
	}()
	for s.isLow() {
		built, err := newSlot(s.outside, s.uplinks)
		if err != nil {
			slog.Warn("preparing a network slot", "error", err)
			return
		} else if !s.shelve(built) {
			built.destroy()
		}
	}
}

func (s *stock) shelve(ready *slot) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.ready = append(s.ready, stocked{ready, time.Now()})
		s.plan()
	}
	return !s.closed
}

func (s *stock) trim() {
	var expired []stocked
	s.mu.Lock()
	for len(s.ready) > stockSize && time.Since(s.ready[0].since) >= s.linger {
		expired, s.ready = append(expired, s.ready[0]), s.ready[1:]
	}
	s.trimming = false
	s.plan()
	s.mu.Unlock()
	for _, each := range expired {
		each.destroy()
	}
}

// giveBack returns at once. A slot that has carried a packet is destroyed, and with it all that the kernel knows of its guest.
func (s *stock) giveBack(used *slot) {
	s.out.Add(-1)
	if kept := used.scrub(s.outside) && s.shelve(used); !kept && !s.inBackground(used.destroy) {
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
