package admission

import (
	"errors"
	"math"
	"time"

	"github.com/forkd/forkd/core/errdefs"
)

// Memory says how much the host has for VMs, in bytes.
type Memory struct {
	// Host returns what can still be allocated, and the size of the whole.
	Host func() (available, total int64)
	// Private returns what a VMM shares with no other.
	Private func(pid int) int64
	// ChildReserve is kept free for each VM to grow into. 0 admits any number.
	ChildReserve int64
	// HostReserve is kept free for all that is not a VM.
	HostReserve int64
	// Budget bounds the private memory and the reserves of all VMs together. 0 leaves that to the host.
	Budget int64
}

func (m Memory) total() int64 {
	_, total := m.Host()
	if total -= m.HostReserve; m.Budget > 0 {
		total = min(total, m.Budget)
	}
	return total
}

func (m Memory) couldHold(count int) bool {
	return m.ChildReserve == 0 || int64(count) <= m.total()/m.ChildReserve
}

// ErrFull is wrapped by a refusal for want of the host's memory.
var ErrFull = errors.New("the host is full")

func (m Memory) errFull(vacancies, asked int) error {
	return errdefs.Unavailable.Errorf("%w: it has room for %d more children at %d MiB each (limits.child_reserve_bytes), and %d were asked for",
		ErrFull, vacancies, m.ChildReserve>>20, asked)
}

// freeBytes is what VMs may still take, their reserves included. Warm VMs give way to them.
func (c *Controller) freeBytes() int64 {
	m := c.options.Memory
	available, _ := m.Host()
	available += c.warmBytes
	if m.Budget == 0 {
		return available - m.HostReserve
	}
	left, now := m.Budget, time.Now()
	for s := range c.reservations {
		if s.pid != 0 && now.Sub(s.measured) > pollInterval {
			s.private, s.measured = m.Private(s.pid), now
		}
		left -= s.private
	}
	return min(available-m.HostReserve, left)
}

// vacancies is how many more VMs fit. It may be negative.
func (c *Controller) vacancies() int {
	if reserve := c.options.Memory.ChildReserve; reserve > 0 {
		return int(c.freeBytes()/reserve) - len(c.reservations)
	}
	return math.MaxInt32
}

// CheckFree is for just before each VM starts: the first of a large batch may have taken more than their reserves.
func (c *Controller) CheckFree() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Measuring is dear, so a recent figure serves while it is far from the limit.
	const margin, fastestFall = 1 << 30, 4 << 30 // bytes, and bytes a second
	reserve := c.options.Memory.ChildReserve
	if reserve == 0 || float64(c.checked-reserve-margin) > time.Since(c.checkedAt).Seconds()*fastestFall {
		return nil
	}
	if c.checked, c.checkedAt = c.freeBytes(), time.Now(); c.checked < reserve {
		return errdefs.Unavailable.Errorf("%w: the children that were started have taken all its memory", ErrFull)
	}
	return nil
}

// Capacity is what the host has left.
type Capacity struct {
	// FreeBytes is what is neither in use nor reserved.
	FreeBytes, ReserveBytes, TotalBytes int64
	// Vacancies is how many more VMs would be admitted, in the place of warm VMs if need be, or nil for any number.
	Vacancies *int
}

// Capacity describes the host.
func (c *Controller) Capacity() Capacity {
	c.mu.Lock()
	defer c.mu.Unlock()
	reserve := c.options.Memory.ChildReserve
	capacity := Capacity{FreeBytes: max(c.freeBytes()-reserve*int64(len(c.reservations)), 0), ReserveBytes: reserve, TotalBytes: c.options.Memory.total()}
	if reserve > 0 {
		capacity.Vacancies = new(int(capacity.FreeBytes / reserve))
	}
	capacity.FreeBytes = max(capacity.FreeBytes-c.warmCost(), 0)
	return capacity
}

// AdmitWarm reserves capacity for a VM that nobody has asked for yet. It counts against the host and no quota, and is to
// be given up as soon as the Controller IsOverdrawn. It returns nil if the next caller would not fit, or a caller is waiting.
func (c *Controller) AdmitWarm() *Reservation {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Two reserves for this one, since what it will occupy is not known yet.
	if reserve := c.options.Memory.ChildReserve; reserve > 0 && (c.next() != nil || c.leftByWarm() < int64(3+c.starting)*reserve) {
		return nil
	}
	c.warm++
	return &Reservation{controller: c, warm: true, holders: 1}
}

// IsOverdrawn reports whether callers have been given capacity that warm VMs are using.
func (c *Controller) IsOverdrawn() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.warm > 0 && c.options.Memory.ChildReserve > 0 && c.leftByWarm() < 0
}

func (c *Controller) warmCost() int64 {
	return c.warmBytes + int64(c.warm)*c.options.Memory.ChildReserve
}

func (c *Controller) leftByWarm() int64 {
	return c.freeBytes() - int64(len(c.reservations))*c.options.Memory.ChildReserve - c.warmCost()
}
