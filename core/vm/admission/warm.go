package admission

import "sync"

// WarmReservation is the right to keep a VM ready that nobody has asked for. It counts against
// the host and no quota, and is to be given up as soon as the Gate IsOverdrawn.
type WarmReservation struct {
	gate    *Controller
	bytes   int64
	release sync.Once
}

// AdmitWarm returns nil if that would leave no room for the next caller, or somebody waits for room.
func (g *Controller) AdmitWarm() *WarmReservation {
	g.mu.Lock()
	defer g.mu.Unlock()
	// Two for this one, since what it will occupy is not known yet.
	if reserve := g.options.Memory.ChildReserve; reserve > 0 && (g.next() != nil || g.leftBySpares() < int64(3+g.starting)*reserve) {
		return nil
	}
	g.spares++
	return &WarmReservation{gate: g}
}

// IsOverdrawn reports whether seats have been granted in the place of spares.
func (g *Controller) IsOverdrawn() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.spares > 0 && g.options.Memory.ChildReserve > 0 && g.leftBySpares() < 0
}

func (g *Controller) spareCost() int64 {
	return g.spareBytes + int64(g.spares)*g.options.Memory.ChildReserve
}

func (g *Controller) leftBySpares() int64 {
	return g.free() - int64(len(g.seats))*g.options.Memory.ChildReserve - g.spareCost()
}

// Occupy measures the VM, once, and returns its private memory.
func (s *WarmReservation) Occupy(pid int) (bytes int64) {
	g := s.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	s.bytes = g.options.Memory.Private(pid)
	g.spareBytes += s.bytes
	return s.bytes
}

// Release is safe to repeat.
func (s *WarmReservation) Release() {
	s.release.Do(func() {
		g := s.gate
		g.mu.Lock()
		defer g.mu.Unlock()
		g.spares, g.spareBytes = g.spares-1, g.spareBytes-s.bytes
	})
}
