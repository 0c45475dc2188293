package vm

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/vm/cgroup"
)

const (
	// GuestMAC is every guest's, so that any snapshot runs on any link.
	GuestMAC = "06:00:00:00:00:02"
	// bootTimeout allows for emulation on a busy host.
	bootTimeout = 5 * time.Minute
)

var kernelArgs = []string{
	"console=ttyS0", "quiet",
	// A panic ends the VMM, which is how the host learns of it.
	"panic=-1",
	// Otherwise a child's first touch of a fresh page would cost the host 2 MiB.
	"transparent_hugepage=madvise",
	// A capture leaves out free pages, so the kernel must not count on their being zeros.
	"init_on_free=0",
	// The CPUs' own lists would hold up to an eighth of the memory, which then looks used.
	"sysctl.vm.percpu_pagelist_high_fraction=256",
	// Idle guests should not wake, and a restore looks like a lockup to the watchdogs.
	"nowatchdog", "rcupdate.rcu_cpu_stall_suppress=1", "sysctl.vm.compaction_proactiveness=0",
	// Nothing in a guest uses pressure figures, auditing or the other security
	// modules, and they add to every context switch and system call.
	"psi=0", "audit=0", "lsm=landlock,yama",
	// The VM is the boundary. Zeroing each page that the kernel takes costs a pipe or a file one more pass over its data.
	"init_on_alloc=0",
}

// Machine is all that is fixed when a guest boots.
type Machine struct {
	VCPUs     int          `json:"vcpus"`
	MemoryMiB int64        `json:"memory_mib"`
	DiskMiB   int64        `json:"disk_mib"`
	Kernel    image.Digest `json:"kernel"`
	Initramfs image.Digest `json:"initramfs"`
	Image     image.Digest `json:"image"`
}

// Origin is what instances start from. One serves any number of them.
type Origin struct {
	Machine Machine
	// Chain gives the private disk; without one, it is a copy of DiskTemplate.
	Chain        []string
	DiskTemplate string
	// State and Memory are restored. Without them the machine boots.
	State  string
	Memory *memory.View
	Limits cgroup.Limits
	Rates  Rates
	// Explain, if set, adds a likely cause to a restore that has failed.
	Explain func(error) error
}

// startOne returns an instance that has not been renewed yet. On failure nothing of it is left.
func (l *Launcher) startOne(ctx context.Context, origin Origin, claim claim, ahead *prepared) (*Instance, error) {
	if ahead == nil {
		ahead = l.spareOrNew(origin)
	}
	ahead.used = true
	inst, err := l.start(ctx, ahead, origin, claim)
	// A spare may have ended while it waited, and the others may hold the last of the network's addresses.
	if err != nil && ctx.Err() == nil && (ahead.wasSpare || (ahead.err != nil && l.spares.discardAll())) {
		return l.start(ctx, l.newPrepared(origin.Limits), origin, claim)
	}
	return inst, err
}

func (l *Launcher) start(ctx context.Context, p *prepared, origin Origin, claim claim) (*Instance, error) {
	id := p.id
	l.count(id, claim)
	vm, err := l.run(ctx, p, origin)
	if err != nil && origin.Explain != nil {
		err = origin.Explain(err)
	}
	if err != nil {
		return nil, errors.Join(l.BlameLimit(id, err), l.Remove(ctx, id, nil))
	}
	inst := l.attach(vm, origin.Memory != nil)
	inst.disk, inst.tracking = p.disk, fromHead
	if origin.Memory == nil {
		inst.tracking = fromZeros
		booting, cancel := context.WithTimeoutCause(ctx, bootTimeout, errdefs.Unavailable.Errorf("its agent has not answered after %s", bootTimeout))
		defer cancel()
		if err := inst.Guest.AwaitBoot(booting); err != nil {
			return nil, errors.Join(fmt.Errorf("the guest did not boot: %w", l.BlameLimit(id, err)), inst.Destroy(ctx, err))
		}
	}
	return inst, nil
}

func (l *Launcher) run(caller context.Context, p *prepared, origin Origin) (*hypervisor.VM, error) {
	// A call that was abandoned could still act after the clean-up, so each is seen through.
	ctx, cancel := uninterrupted(caller)
	defer cancel()
	if l.prepare(ctx, p, origin); p.err != nil || caller.Err() != nil {
		return nil, errors.Join(p.err, context.Cause(caller))
	}
	vmms := l.backends.Hypervisor.Client
	if origin.Memory != nil {
		if p.source.GetKind() != memory.SourceKind_SOURCE_KIND_FILE {
			ctx = l.whileServed(ctx, p.id)
		}
		return vmms.Load(ctx, l.loadRequest(p, origin))
	}
	return vmms.Boot(ctx, &hypervisor.BootRequest{
		Id: p.id, Machine: l.machineOf(p, origin), KernelArgs: kernelArgs,
		Kernel: l.images.Path(origin.Machine.Kernel), Initramfs: l.images.Path(origin.Machine.Initramfs),
	})
}

func (l *Launcher) machineOf(p *prepared, origin Origin) *hypervisor.Machine {
	return &hypervisor.Machine{
		Vcpus: int32(origin.Machine.VCPUs), MemoryMib: origin.Machine.MemoryMiB,
		Image: l.images.Path(origin.Machine.Image), Disk: p.disk, Mac: GuestMAC,
	}
}

func (l *Launcher) loadRequest(p *prepared, origin Origin) *hypervisor.LoadRequest {
	return &hypervisor.LoadRequest{Id: p.id, Machine: l.machineOf(p, origin), State: origin.State, Source: p.source}
}

// whileServed ends if the instance's memory is lost, on which a load would wait for ever.
func (l *Launcher) whileServed(ctx context.Context, id string) context.Context {
	served, lose := context.WithCancelCause(ctx)
	go func() {
		if lost, err := l.backends.Memory.Client.Wait(served, &memory.Instance{Id: id}); err == nil {
			lose(errdefs.Unavailable.Errorf("%s", lost.GetReason()))
		}
	}()
	return served
}

// stepTimeout bounds work that goes on after its caller has given up.
const stepTimeout = 10 * time.Minute

func uninterrupted(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), stepTimeout)
}
