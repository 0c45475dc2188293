package vm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/core/plugin/storage"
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
	// Idle guests should not wake, and a restore looks like a lockup to the watchdogs.
	"nowatchdog", "rcupdate.rcu_cpu_stall_suppress=1", "sysctl.vm.compaction_proactiveness=0",
	// Nothing in a guest uses pressure figures, auditing or the other security
	// modules, and they add to every context switch and system call.
	"psi=0", "audit=0", "lsm=landlock,yama",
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
	if ahead != nil && ahead.err != nil {
		return nil, ahead.err
	} else if ahead != nil {
		ahead.used = true
		return l.start(ctx, ahead.id, ahead.disk, origin, claim, func(ctx context.Context) error {
			_, err := l.backends.Hypervisor.Client.Launch(ctx, ahead.launch)
			return err
		})
	}
	var id string
	if origin.Memory != nil && origin.Rates == (Rates{}) { // rates are set at a VMM's launch, and a boot would gain nothing
		id = l.takePrelaunched()
	}
	if id != "" {
		// Its VMM may have ended while it waited.
		if inst, err := l.start(ctx, id, "", origin, claim, func(context.Context) error { return l.limit(id, origin.Limits) }); err == nil || ctx.Err() != nil {
			return inst, err
		}
	}
	id, err := l.newDir()
	if err != nil {
		return nil, err
	}
	return l.start(ctx, id, "", origin, claim, func(ctx context.Context) error { return l.launchVMM(ctx, id, origin.Limits, origin.Rates) })
}

// newDir comes first, and the directory goes last, so it marks whatever a crash leaves.
func (l *Launcher) newDir() (id string, err error) {
	id = ident.New("vm")
	return id, os.MkdirAll(filepath.Join(l.dir, id), 0o700)
}

// start makes the disk unless it is given one.
func (l *Launcher) start(ctx context.Context, id, disk string, origin Origin, claim claim, launch func(context.Context) error) (*Instance, error) {
	l.count(id, claim)
	vm, err := l.run(ctx, id, origin, launch, &disk)
	if err != nil && origin.Explain != nil {
		err = origin.Explain(err)
	}
	if err != nil {
		return nil, errors.Join(l.BlameLimit(id, err), l.Remove(ctx, id, nil))
	}
	inst := l.attach(vm, origin.Memory != nil)
	inst.disk, inst.tracking = disk, fromHead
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

// run also sets disk to the path of the instance's own.
func (l *Launcher) run(caller context.Context, id string, origin Origin, launch func(context.Context) error, disk *string) (*hypervisor.VM, error) {
	// A call that was abandoned could still act after the clean-up, so each is seen through.
	ctx, cancel := uninterrupted(caller)
	defer cancel()
	vmms := l.backends.Hypervisor.Client

	var source *memory.Source
	var meanwhile errgroup.Group
	if *disk == "" {
		meanwhile.Go(func() (err error) {
			*disk, err = l.createDisk(ctx, id, origin)
			return err
		})
	}
	if origin.Memory != nil {
		meanwhile.Go(func() (err error) {
			source, err = l.backends.Memory.Client.Prepare(ctx, &memory.PrepareRequest{Id: id, View: origin.Memory})
			return err
		})
	}
	if err := errors.Join(launch(ctx), meanwhile.Wait(), context.Cause(caller)); err != nil {
		return nil, err
	}

	machine := &hypervisor.Machine{
		Vcpus: int32(origin.Machine.VCPUs), MemoryMib: origin.Machine.MemoryMiB,
		Image: l.images.Path(origin.Machine.Image), Disk: *disk, Mac: GuestMAC,
	}
	if origin.Memory != nil {
		if source.GetKind() != memory.SourceKind_SOURCE_KIND_FILE {
			ctx = l.whileServed(ctx, id)
		}
		return vmms.Load(ctx, &hypervisor.LoadRequest{Id: id, Machine: machine, State: origin.State, Source: source})
	}
	return vmms.Boot(ctx, &hypervisor.BootRequest{
		Id: id, Machine: machine, KernelArgs: kernelArgs,
		Kernel: l.images.Path(origin.Machine.Kernel), Initramfs: l.images.Path(origin.Machine.Initramfs),
	})
}

func (l *Launcher) createDisk(ctx context.Context, id string, origin Origin) (path string, err error) {
	made, err := l.backends.Storage.Client.CreateDisk(ctx, &storage.CreateDiskRequest{Id: id, Chain: origin.Chain, Template: origin.DiskTemplate})
	return made.GetPath(), err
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

// launchVMM makes all that does not depend on a snapshot: the cgroups, the link and the empty VMM.
func (l *Launcher) launchVMM(ctx context.Context, id string, limits cgroup.Limits, rates Rates) error {
	request, err := l.prepareLaunch(ctx, id, limits, rates)
	if err == nil {
		_, err = l.backends.Hypervisor.Client.Launch(ctx, request)
	}
	return err
}

// prepareLaunch makes the cgroups and the link.
func (l *Launcher) prepareLaunch(ctx context.Context, id string, limits cgroup.Limits, rates Rates) (*hypervisor.LaunchRequest, error) {
	var link *network.Link
	var meanwhile errgroup.Group
	meanwhile.Go(func() (err error) {
		link, err = l.backends.Network.Client.Prepare(ctx, &network.Instance{Id: id})
		return err
	})
	confinement, err := l.confine(id, limits)
	if err := errors.Join(err, meanwhile.Wait()); err != nil {
		return nil, err
	}
	return &hypervisor.LaunchRequest{Id: id, Dir: filepath.Join(l.dir, id), Link: link, Confinement: confinement, Rates: rates.encode()}, nil
}

// stepTimeout bounds work that goes on after its caller has given up.
const stepTimeout = 10 * time.Minute

func uninterrupted(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), stepTimeout)
}
