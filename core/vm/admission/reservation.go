package admission

import (
	"cmp"
	"context"
	"math"
	"slices"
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
func MilliCPU(cpus float64) int64 { return int64(math.Round(cpus * 1000)) }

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
func (c *Controller) CheckQuota(owner string, used, more Use) error {
	const over = "tenant %s has %v %s and asks for %v more, and its %s is %v"
	switch quota, sum := c.options.Quota(owner), used.plus(more, 1); {
	case more.Sandboxes > 0 && quota.Sandboxes != nil && sum.Sandboxes > *quota.Sandboxes:
		return errdefs.OverQuota.Errorf(over, owner, used.Sandboxes, "running sandboxes", more.Sandboxes, "max_sandboxes", *quota.Sandboxes)
	case more.MemoryMiB > 0 && quota.MemoryMiB != nil && sum.MemoryMiB > *quota.MemoryMiB:
		return errdefs.OverQuota.Errorf(over, owner, used.MemoryMiB, "MiB of memory", more.MemoryMiB, "max_memory_mib", *quota.MemoryMiB)
	case more.MilliCPU > 0 && quota.CPU != nil && sum.MilliCPU > MilliCPU(*quota.CPU):
		return errdefs.OverQuota.Errorf(over, owner, used.CPU(), "CPUs", more.CPU(), "max_cpu", *quota.CPU)
	}
	return nil
}

// Reservation is the right to run one VM. A VM that replaces another shares its reservation, so a rollback needs no spare quota.
// It lasts while a caller holds it or a VM occupies it. The Controller's lock guards it.
type Reservation struct {
	controller *Controller
	owner      string
	// warm marks one from AdmitWarm.
	warm      bool
	use       Use
	holders   int
	occupants []*Occupant
	freed     bool
	// pid is 0 until a VM is up. private is that VMM's private memory, as it was measured.
	pid      int
	private  int64
	measured time.Time
}

// Occupant is one VM on a reservation.
type Occupant struct {
	reservation *Reservation
	use         Use
	pid         int
}

// change applies an edit, and then brings the accounts into line. A reservation that was freed stays so.
func (r *Reservation) change(edit func()) {
	c := r.controller
	c.mu.Lock()
	defer c.mu.Unlock()
	if r.freed {
		return
	}
	if edit(); r.holders == 0 && len(r.occupants) == 0 {
		c.free(r)
	} else if r.holders == 0 {
		newest := r.occupants[len(r.occupants)-1]
		if r.resize(newest.use); newest.pid != 0 {
			r.pid = newest.pid
		}
	}
	c.dispatch()
}

func (r *Reservation) resize(use Use) {
	if !r.warm {
		a := r.controller.account(r.owner)
		a.used, r.use = a.used.Minus(r.use).Plus(use), use
	}
}

// Owner names the tenant that it counts against.
func (r *Reservation) Owner() string { return r.owner }

// IsWarm reports whether it came from AdmitWarm.
func (r *Reservation) IsWarm() bool { return r.warm }

// Retain adds a holder, who calls Release.
func (r *Reservation) Retain() { r.change(func() { r.holders++ }) }

// Release ends one caller's hold.
func (r *Reservation) Release() { r.change(func() { r.holders-- }) }

// Grow makes a held reservation fit a larger VM, if the quota allows. It shrinks to its VM's size when the last holder lets go.
func (c *Controller) Grow(_ context.Context, r *Reservation, next Use) (err error) {
	r.change(func() {
		larger := Use{max(r.use.Sandboxes, next.Sandboxes), max(r.use.MemoryMiB, next.MemoryMiB), max(r.use.MilliCPU, next.MilliCPU)}
		if err = c.CheckQuota(r.owner, c.account(r.owner).used, larger.Minus(r.use)); err == nil {
			r.resize(larger)
		}
	})
	return err
}

// Occupy puts a VM on a held reservation. use is what that VM counts for.
func (r *Reservation) Occupy(use Use) *Occupant {
	o := &Occupant{reservation: r, use: use}
	r.change(func() { r.occupants = append(r.occupants, o) })
	return o
}

// Up says that the VM is ready, so that its real memory counts from now on.
func (o *Occupant) Up(pid int) {
	r, c := o.reservation, o.reservation.controller
	r.change(func() {
		if r.warm { // measured once, since it runs nothing
			r.private = c.options.Memory.Private(pid)
			c.warmBytes += r.private
		} else if r.pid == 0 && pid != 0 {
			c.starting--
		}
		o.pid, r.pid, r.measured = pid, cmp.Or(pid, r.pid), time.Time{}
	})
}

// Retire stops counting a VM that is about to end against its owner's quota. It counts against the host until Leave.
func (o *Occupant) Retire() { o.reservation.change(func() { o.use = Use{} }) }

// Leave takes the VM off its reservation. It is safe to repeat.
func (o *Occupant) Leave() {
	r := o.reservation
	r.change(func() { r.occupants = slices.DeleteFunc(r.occupants, func(other *Occupant) bool { return other == o }) })
}

// PrivateBytes is the memory that a warm VM shared with no other when it came up.
func (r *Reservation) PrivateBytes() (bytes int64) {
	r.change(func() { bytes = r.private })
	return bytes
}
