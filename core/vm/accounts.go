package vm

import (
	"context"

	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/vm/admission"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// UseOf is what a VM counts for against a quota: the most that it could take.
func UseOf(machine Machine, limits cgroup.Limits) admission.Use {
	use := admission.Use{MemoryMiB: machine.MemoryMiB, MilliCPU: admission.MilliCPU(float64(machine.VCPUs))}
	if limits.MemoryMiB > 0 {
		use.MemoryMiB = min(use.MemoryMiB, limits.MemoryMiB)
	}
	if limits.CPU > 0 {
		use.MilliCPU = min(use.MilliCPU, admission.MilliCPU(limits.CPU))
	}
	return use
}

// claim is what a VM is started under.
type claim struct {
	reservation *admission.Reservation
	use         admission.Use
	limits      cgroup.Limits
}

// account is kept for each VM from before its VMM starts until that has stopped.
type account struct {
	claim
	occupant *admission.Occupant
	pid      int
	// lingering means that its VMM could not be stopped.
	lingering bool
}

func (l *Launcher) accountOf(id string) account {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.accounts[id]
}

// count puts a VM on a reservation, and takes it off any other.
func (l *Launcher) count(id string, c claim) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.accounts[id].leave()
	l.accounts[id] = account{claim: c, occupant: c.reservation.Occupy(c.use)}
}

func (a account) leave() {
	if a.occupant != nil {
		a.occupant.Leave()
	}
}

func (l *Launcher) countUp(inst *Instance) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.accounts[inst.ID]
	a.pid = inst.Pid
	l.accounts[inst.ID] = a
	a.occupant.Up(inst.Pid)
}

// countLingering gives a VM that could not be stopped a reservation of its own, since its owner has moved on.
func (l *Launcher) countLingering(id string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.accounts[id]
	if a.reservation == nil || a.lingering {
		return
	}
	a.leave()
	a.reservation = l.Controller.Adopt(a.reservation.Owner(), a.use)
	defer a.reservation.Release()
	a.occupant, a.lingering = a.reservation.Occupy(a.use), true
	a.occupant.Up(a.pid)
	l.accounts[id] = a
}

func (l *Launcher) uncount(id string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.accounts[id].leave()
	delete(l.accounts, id)
}

// Reservation is the one that the VM occupies. Retain it to start the VM that replaces this one.
func (inst *Instance) Reservation() *admission.Reservation {
	return inst.launcher.accountOf(inst.ID).reservation
}

// Retire is for a VM that is about to be removed, so that whoever sees its sandbox stop also finds the quota free.
func (inst *Instance) Retire() {
	if a := inst.launcher.accountOf(inst.ID); a.occupant != nil && !a.lingering {
		a.occupant.Retire()
	}
}

// Vacate is for a warm VM that is about to be checked out, on a reservation that the caller has already.
func (inst *Instance) Vacate() { inst.launcher.accountOf(inst.ID).leave() }

// MeasureDisks returns the bytes that the instances' own disks take, or nothing if the backend cannot say at the moment.
func (l *Launcher) MeasureDisks(ctx context.Context, ids ...string) map[string]int64 {
	sizes, _ := l.backends.Storage.Client.MeasureDisks(ctx, &storage.MeasureRequest{Ids: ids})
	return sizes.GetBytes()
}
