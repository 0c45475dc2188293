package admission

import (
	"math"
	"time"

	"github.com/forkd/forkd/core/errdefs"
)

// Use is what VMs count for against a quota.
type Use struct {
	Sandboxes int
	MemoryMiB int64
	// MilliCPU is in thousandths of a CPU, whose sums do not drift.
	MilliCPU int64
}

// MilliCPU converts a number of CPUs.
func MilliCPU(processors float64) int64 { return int64(math.Round(processors * 1000)) }

// CPU is in CPUs.
func (u Use) CPU() float64 { return float64(u.MilliCPU) / 1000 }

func (u Use) plus(each Use, count int) Use {
	return Use{u.Sandboxes + each.Sandboxes*count, u.MemoryMiB + each.MemoryMiB*int64(count), u.MilliCPU + each.MilliCPU*int64(count)}
}

// Plus adds each part.
func (u Use) Plus(other Use) Use { return u.plus(other, 1) }

// Minus may give negative parts.
func (u Use) Minus(other Use) Use { return u.plus(other, -1) }

// Covers reports whether no part of other is larger.
func (u Use) Covers(other Use) bool {
	return u.Sandboxes >= other.Sandboxes && u.MemoryMiB >= other.MemoryMiB && u.MilliCPU >= other.MilliCPU
}

// CheckQuota looks only at what would grow, so that an owner whose quota was lowered can still shrink.
func (g *Controller) CheckQuota(owner string, used, more Use) error {
	const over = "tenant %s has %v %s and asks for %v more, and its %s is %v"
	switch quota, sum := g.options.Quota(owner), used.plus(more, 1); {
	case more.Sandboxes > 0 && quota.Sandboxes != nil && sum.Sandboxes > *quota.Sandboxes:
		return errdefs.OverQuota.Errorf(over, owner, used.Sandboxes, "running sandboxes", more.Sandboxes, "max_sandboxes", *quota.Sandboxes)
	case more.MemoryMiB > 0 && quota.MemoryMiB != nil && sum.MemoryMiB > *quota.MemoryMiB:
		return errdefs.OverQuota.Errorf(over, owner, used.MemoryMiB, "MiB of memory", more.MemoryMiB, "max_memory_mib", *quota.MemoryMiB)
	case more.MilliCPU > 0 && quota.CPU != nil && sum.MilliCPU > MilliCPU(*quota.CPU):
		return errdefs.OverQuota.Errorf(over, owner, used.CPU(), "CPUs", more.CPU(), "max_cpu", *quota.CPU)
	}
	return nil
}

// Reservation is the right to run one VM. The Gate's lock guards it.
type Reservation struct {
	gate  *Controller
	owner string
	use   Use
	// pid is 0 until the VM is up.
	pid      int
	private  int64
	measured time.Time
}

// Grow makes the seat fit a VM that is to replace its present one, if the quota allows. Occupy then settles it.
func (s *Reservation) Grow(next Use) error {
	g := s.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	wider := Use{max(s.use.Sandboxes, next.Sandboxes), max(s.use.MemoryMiB, next.MemoryMiB), max(s.use.MilliCPU, next.MilliCPU)}
	err := g.CheckQuota(s.owner, g.account(s.owner).used, wider.plus(s.use, -1))
	if err == nil {
		s.resize(wider)
	}
	return err
}

func (s *Reservation) resize(use Use) {
	a := s.gate.account(s.owner)
	a.used, s.use = a.used.plus(s.use, -1).plus(use, 1), use
}

// Occupy says which VMM has the seat now, and what that counts for.
func (s *Reservation) Occupy(pid int, use Use) {
	g := s.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if s.pid == pid && s.use == use {
		return
	}
	if s.pid == 0 && pid != 0 {
		g.starting--
	}
	s.pid, s.measured = pid, time.Time{}
	s.resize(use)
	g.dispatch()
}

// Release gives the seat up. It is safe to repeat, and on nil.
func (s *Reservation) Release() {
	if s == nil {
		return
	}
	g := s.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if _, held := g.seats[s]; !held {
		return
	}
	delete(g.seats, s)
	if s.pid == 0 {
		g.starting--
	}
	s.resize(Use{})
	g.account(s.owner).seats--
	g.dispatch()
}
