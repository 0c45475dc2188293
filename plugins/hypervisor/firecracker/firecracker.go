// Package firecracker is the default hypervisor: stock Firecracker on KVM.
package firecracker

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/fsutil"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/hypervisor/internal/jail"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

const (
	tapName  = "tap0"
	guestCID = 3
	// capturedMark exists from a capture to the next resume.
	capturedMark = "captured"
)

type driver struct {
	program, fallback string

	probeHoles sync.Once
	exactHoles bool
}

// New returns the backend. The setting "path" names the program; without it
// PATH is searched, and then the setting "fallback" applies.
func New(env plugin.Env) hypervisor.HypervisorServer {
	return vmm.NewServer(env, &driver{program: env.Settings["path"], fallback: env.Settings["fallback"]})
}

func (*driver) Channel() hypervisor.ChannelKind { return hypervisor.ChannelKind_CHANNEL_KIND_VSOCK }

func (d *driver) Jail() jail.Contents {
	return jail.Contents{Program: d.program, Devices: []string{"/dev/kvm", "/dev/net/tun", faultDevice}}
}

// Launch leaves Firecracker its default seccomp filter.
func (d *driver) Launch(_ context.Context, v *vmm.VMM) error {
	args := []string{d.program, "--api-sock", vmm.ControlSocket, "--level", "Warn"}
	command := vmm.Command{Args: args, MakesSockets: true, Tap: cmp.Or(v.Link.Tap, tapName)}
	if v.Link.Kind != network.LinkKind_LINK_KIND_TAP {
		command.Unjailed = isolatedLink()
	}
	if err := v.Start(command); err != nil || v.Link.Kind != network.LinkKind_LINK_KIND_ENDPOINT {
		return err
	}
	return v.OfferOwnTap(tapName)
}

func (*driver) Boot(ctx context.Context, v *vmm.VMM, request *hypervisor.BootRequest) error {
	machine := request.GetMachine()
	// The keyboard controller serves only to reset the machine, and probing it is slow.
	kernelArgs := slices.Concat(request.GetKernelArgs(), []string{"reboot=k", "i8042.noaux", "i8042.nomux", "i8042.dumbkbd"})
	return begin(ctx, v, []string{vmm.KernelFile, vmm.InitramfsFile}, func(a api) error {
		sdk := a.sdk()
		drive := func(name string, readOnly bool) error {
			return failure(sdk.PutGuestDriveByID(operations.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID(name).WithBody(&models.Drive{
				DriveID: &name, PathOnHost: &name, IsReadOnly: &readOnly, IsRootDevice: new(false),
				CacheType: new(models.DriveCacheTypeWriteback),
			})))
		}
		err := errors.Join(
			failure(sdk.PutMachineConfiguration(operations.NewPutMachineConfigurationParamsWithContext(ctx).WithBody(&models.MachineConfiguration{
				VcpuCount: new(int64(machine.GetVcpus())), MemSizeMib: new(machine.GetMemoryMib()), TrackDirtyPages: true,
			}))),
			failure(sdk.PutGuestBootSource(operations.NewPutGuestBootSourceParamsWithContext(ctx).WithBody(&models.BootSource{
				KernelImagePath: new(vmm.KernelFile), InitrdPath: vmm.InitramfsFile, BootArgs: strings.Join(kernelArgs, " "),
			}))),
			drive(vmm.ImageFile, true),
			drive(vmm.DiskFile, false),
			failure(sdk.PutGuestNetworkInterfaceByID(operations.NewPutGuestNetworkInterfaceByIDParamsWithContext(ctx).WithIfaceID("eth0").WithBody(&models.NetworkInterface{
				IfaceID: new("eth0"), HostDevName: new(cmp.Or(v.Link.Tap, tapName)), GuestMac: machine.GetMac(),
			}))),
			failure(sdk.PutGuestVsock(operations.NewPutGuestVsockParamsWithContext(ctx).WithBody(&models.Vsock{
				GuestCid: new(int64(guestCID)), UdsPath: new(vmm.ChannelSocket),
			}))),
			a.send(ctx, http.MethodPut, "/entropy", struct{}{}, nil),
		)
		if err != nil {
			return err
		}
		return failure(sdk.CreateSyncAction(operations.NewCreateSyncActionParamsWithContext(ctx).WithInfo(&models.InstanceActionInfo{
			ActionType: new(models.InstanceActionInfoActionTypeInstanceStart),
		})))
	})
}

// begin gives the VMM its disks and the named files, and has start run its guest.
func begin(ctx context.Context, v *vmm.VMM, files []string, start func(api) error) error {
	if err := v.Admit(append(files, vmm.ImageFile, vmm.DiskFile)); err != nil {
		return err
	}
	if err := withAPI(v, start); err != nil {
		return err
	}
	if err := v.Settle(); err != nil {
		return err
	}
	return withAPI(v, func(a api) error { return a.imposeRates(ctx, v.Rates) })
}

func failure[Reply any](_ Reply, err error) error { return err }

func (*driver) Load(ctx context.Context, v *vmm.VMM, request *hypervisor.LoadRequest) error {
	backend := "File"
	if request.GetSource().GetKind() == memory.SourceKind_SOURCE_KIND_FAULT_HANDLER {
		backend = "Uffd"
		if err := checkFaultAccess(v); err != nil {
			return err
		}
	}
	return begin(ctx, v, []string{vmm.StateFile, vmm.MemoryFile}, func(a api) error {
		return a.send(ctx, http.MethodPut, "/snapshot/load", map[string]any{
			"snapshot_path":     vmm.StateFile,
			"mem_backend":       map[string]string{"backend_type": backend, "backend_path": vmm.MemoryFile},
			"network_overrides": []map[string]string{{"iface_id": "eth0", "host_dev_name": cmp.Or(v.Link.Tap, tapName)}},
			"track_dirty_pages": true,
			"resume_vm":         true,
		}, nil)
	})
}

func (*driver) Pause(ctx context.Context, v *vmm.VMM) error {
	v.Stopping()
	return withAPI(v, func(a api) error { return a.setState(ctx, models.VMStatePaused) })
}

func (*driver) Paused(ctx context.Context, v *vmm.VMM) (paused bool, err error) {
	err = withAPI(v, func(a api) error {
		paused, err = a.paused(ctx)
		return err
	})
	return paused, err
}

func (d *driver) Capture(ctx context.Context, v *vmm.VMM, request *hypervisor.CaptureRequest) ([]layer.Extent, error) {
	kind := models.SnapshotCreateParamsSnapshotTypeDiff
	// A diff is a sparse file, and says nothing where the file system blurs its holes.
	d.probeHoles.Do(func() { d.exactHoles = layer.HasExactHoles(filepath.Dir(request.GetMemory())) })
	if request.GetFull() || !d.exactHoles {
		kind = models.SnapshotCreateParamsSnapshotTypeFull
	}
	err := withAPI(v, func(a api) error {
		if paused, err := a.paused(ctx); err != nil {
			return err
		} else if !paused {
			return errdefs.Conflict.Errorf("the guest must be paused for a capture")
		}
		// Firecracker would write into a file that is there, and its old data would pass for changes.
		if err := os.RemoveAll(request.GetMemory()); err != nil {
			return err
		}
		paths, err := v.Lend(map[string]string{vmm.StateFile: request.GetState(), vmm.MemoryFile: request.GetMemory()})
		if err != nil {
			return err
		}
		if err := a.liftRates(ctx, v.Rates); err != nil {
			return err
		}
		if err := a.createSnapshot(ctx, kind, paths[vmm.StateFile], paths[vmm.MemoryFile]); err != nil {
			return err
		}
		return os.WriteFile(v.Path(capturedMark), nil, 0o600)
	})
	if err != nil {
		return nil, err
	}
	if kind == models.SnapshotCreateParamsSnapshotTypeFull {
		return []layer.Extent{{Length: v.MemoryBytes}}, nil
	}
	return layer.FileExtents(request.GetMemory())
}

// Resume works round a fault of 1.16: each resume blocks vsock until the guest
// has acknowledged a reset, which only the saving of device state sends.
func (*driver) Resume(ctx context.Context, v *vmm.VMM) error {
	return withAPI(v, func(a api) error {
		if paused, err := a.paused(ctx); err != nil || !paused {
			return err
		}
		if err := a.imposeRates(ctx, v.Rates); err != nil {
			return err
		}
		if !fsutil.Exists(v.Path(capturedMark)) {
			// It fails at opening its file: after the reset is sent, and before the dirty pages are forgotten.
			_ = a.createSnapshot(ctx, models.SnapshotCreateParamsSnapshotTypeDiff, "absent/state", "absent/memory")
		}
		if err := os.RemoveAll(v.Path(capturedMark)); err != nil {
			return err
		}
		return a.setState(ctx, models.VMStateResumed)
	})
}
