package enginetest

import (
	"context"
	"errors"
	"os"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/guesttest"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
)

// maxRealPid is Linux's limit. The fakes' pids are above it, so that none names a real process.
const maxRealPid = 1 << 22

// VM is a fake VMM and its guest.
type VM struct {
	// Guest is nil in a VMM that is only launched.
	*guesttest.Guest
	// ID is the instance's.
	ID     string
	Pid    int
	Launch *hypervisor.LaunchRequest
	// Machine and Booted are set with Guest.
	Machine *hypervisor.Machine
	Booted  bool

	host   *Host
	paused bool
	reason string
	// clean is the memory as it was at the load or the last capture.
	clean pages
	// taken is what PauseAndCapture has left for the Capture of the file takenFor.
	taken    func() (*hypervisor.Captured, error)
	takenFor string
}

func (vm *VM) alive() bool { return vm != nil && vm.Guest != nil && vm.reason == "" }

// Alive reports whether it has a guest and has not ended.
func (vm *VM) Alive() (alive bool) {
	vm.host.change(func() { alive = vm.alive() })
	return alive
}

// Running reports whether it is alive and its guest is not stopped.
func (vm *VM) Running() (running bool) {
	vm.host.change(func() { running = vm.alive() && !vm.paused })
	return running
}

// Kill ends the VMM from outside. The reason is what Wait answers.
func (vm *VM) Kill(reason string) { vm.host.change(func() { vm.end(reason) }) }

func (vm *VM) end(reason string) {
	if vm.alive() {
		vm.End()
	}
	if vm.reason == "" {
		vm.reason = reason
	}
}

func (vm *VM) describe() *hypervisor.VM {
	return &hypervisor.VM{Id: vm.ID, Running: vm.alive(), Pid: int32(vm.Pid), Paused: vm.paused}
}

type fakeHypervisor struct {
	hypervisor.UnimplementedHypervisorServer
	*Host
}

func (f fakeHypervisor) find(id string) (*VM, error) {
	vm := f.vms[id]
	if vm == nil {
		return nil, errdefs.NotFound.Errorf("there is no VMM %s", id)
	} else if vm.reason != "" {
		return nil, errdefs.Conflict.Errorf("the VMM has ended: %s", vm.reason)
	}
	return vm, nil
}

func (f fakeHypervisor) Launch(_ context.Context, request *hypervisor.LaunchRequest) (*hypervisor.Done, error) {
	if id := request.GetId(); f.links[id] == nil {
		return nil, f.breach("%s was launched without a link", id)
	} else if f.vms[id] == nil {
		f.lastPid++
		f.vms[id] = &VM{ID: id, Pid: int(f.lastPid), Launch: request, host: f.Host}
	}
	return &hypervisor.Done{}, nil
}

func (f fakeHypervisor) run(id string, machine *hypervisor.Machine, start func(*VM) (*guesttest.Guest, error)) (*hypervisor.VM, error) {
	vm, err := f.find(id)
	if err != nil {
		return nil, err
	} else if vm.Guest != nil {
		return vm.describe(), nil
	} else if _, err := os.Stat(machine.GetImage()); err != nil {
		return nil, err
	}
	started, err := start(vm)
	if err != nil {
		return nil, err
	}
	vm.Guest, vm.Machine = started, machine
	return vm.describe(), nil
}

func (f fakeHypervisor) Boot(_ context.Context, request *hypervisor.BootRequest) (*hypervisor.VM, error) {
	return f.run(request.GetId(), request.GetMachine(), func(vm *VM) (*guesttest.Guest, error) {
		_, kernelErr := os.Stat(request.GetKernel())
		_, initramfsErr := os.Stat(request.GetInitramfs())
		if err := errors.Join(kernelErr, initramfsErr); err != nil {
			return nil, err
		}
		vm.Booted = true
		return f.World.Boot(diskFile(request.GetMachine().GetDisk()))
	})
}

func (f fakeHypervisor) Load(_ context.Context, request *hypervisor.LoadRequest) (*hypervisor.VM, error) {
	return f.run(request.GetId(), request.GetMachine(), func(vm *VM) (*guesttest.Guest, error) {
		if format, err := os.ReadFile(request.GetState()); err != nil {
			return nil, err
		} else if string(format) != f.Hypervisor.GetStateFormat() {
			return nil, errdefs.Internal.Errorf("the VMM cannot load the device state %q", format)
		}
		source := f.sources[request.GetSource().GetPath()]
		if source == nil {
			return nil, f.breach("%s was loaded without a memory source", vm.ID)
		}
		saved, err := readMemory(source.pieces)
		if err != nil {
			return nil, err
		}
		vm.clean = layOut(saved)
		return f.World.Load(saved, diskFile(request.GetMachine().GetDisk()))
	})
}

func (f fakeHypervisor) setPaused(id string, paused bool) error {
	vm, err := f.find(id)
	if err == nil {
		vm.paused = paused
		vm.SetPaused(paused)
	}
	return err
}

func (f fakeHypervisor) Pause(_ context.Context, instance *hypervisor.Instance) (*hypervisor.Done, error) {
	return &hypervisor.Done{}, f.setPaused(instance.GetId(), true)
}

// Resume reports a pause that is not 0, which would mean that there was none.
func (f fakeHypervisor) Resume(_ context.Context, instance *hypervisor.Instance) (*hypervisor.Resumed, error) {
	return &hypervisor.Resumed{StoppedMicros: 1}, f.setPaused(instance.GetId(), false)
}

func (f fakeHypervisor) PrepareCapture(_ context.Context, request *hypervisor.CaptureRequest) (*hypervisor.Done, error) {
	_, err := f.find(request.GetId())
	return &hypervisor.Done{}, err
}

func (f fakeHypervisor) PauseAndCapture(ctx context.Context, request *hypervisor.CaptureRequest) (*hypervisor.Done, error) {
	if err := f.setPaused(request.GetId(), true); err != nil {
		return nil, err
	}
	captured, err := f.Capture(ctx, request)
	vm := f.vms[request.GetId()]
	vm.takenFor, vm.taken = request.GetMemory(), func() (*hypervisor.Captured, error) { return captured, err }
	return &hypervisor.Done{}, nil
}

// Capture forgets what was dirty, as Firecracker's does.
func (f fakeHypervisor) Capture(_ context.Context, request *hypervisor.CaptureRequest) (*hypervisor.Captured, error) {
	vm, err := f.find(request.GetId())
	if err != nil {
		return nil, err
	} else if vm.takenFor == request.GetMemory() {
		return vm.taken()
	} else if !vm.paused {
		return nil, f.breach("%s was captured while it ran", vm.ID)
	}
	saved, err := vm.Save()
	if err != nil {
		return nil, err
	}
	present, before := layOut(saved), vm.clean
	if vm.clean = present; request.GetFull() {
		before = nil
	}
	extents, err := present.writeChanged(request.GetMemory(), vm.Machine.GetMemoryMib()<<20, before)
	err = errors.Join(err, os.WriteFile(request.GetState(), []byte(f.Hypervisor.GetStateFormat()), 0o600))
	return &hypervisor.Captured{Extents: memory.EncodeExtents(extents)}, err
}

func (fakeHypervisor) FinishCapture(context.Context, *hypervisor.CaptureRequest) (*hypervisor.Done, error) {
	return &hypervisor.Done{}, nil
}

func (f fakeHypervisor) Wait(ctx context.Context, instance *hypervisor.Instance) (*hypervisor.Ended, error) {
	vm := f.vms[instance.GetId()]
	if vm == nil {
		return nil, errdefs.NotFound.Errorf("there is no VMM %s", instance.GetId())
	}
	err := f.await(ctx, func() bool { return vm.reason != "" })
	return &hypervisor.Ended{Reason: vm.reason}, err
}

func (f fakeHypervisor) Stop(_ context.Context, instance *hypervisor.Instance) (*hypervisor.Done, error) {
	if vm := f.vms[instance.GetId()]; vm != nil {
		vm.end("the VMM was stopped")
		delete(f.vms, vm.ID)
	}
	return &hypervisor.Done{}, nil
}

func (f fakeHypervisor) List(context.Context, *hypervisor.ListRequest) (*hypervisor.VMs, error) {
	list := &hypervisor.VMs{}
	for _, vm := range f.vms {
		list.Vms = append(list.Vms, vm.describe())
	}
	return list, nil
}
