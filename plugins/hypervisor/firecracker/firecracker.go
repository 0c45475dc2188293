// Package firecracker is the default hypervisor: stock Firecracker on KVM.
package firecracker

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"github.com/forkd/forkd/core/errdefs"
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
	// createVM is KVM_CREATE_VM. In a load, Firecracker calls it after it has mapped the guest's memory and before it reads any.
	createVM = 0xae01
)

type driver struct {
	program, fallback string
	patches           bool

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
	if d.patches {
		command.HoldAt = createVM
	}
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
			// It does nothing until the guest loads its driver. Hinting, the other way to free pages, has a race.
			a.send(ctx, http.MethodPut, "/balloon", map[string]any{"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true}, nil),
		)
		if err != nil {
			return err
		}
		return v.WhileHeld(func() error {
			return failure(sdk.CreateSyncAction(operations.NewCreateSyncActionParamsWithContext(ctx).WithInfo(&models.InstanceActionInfo{
				ActionType: new(models.InstanceActionInfoActionTypeInstanceStart),
			})))
		}, func() error { return nil })
	})
}

// begin gives the VMM its disks and the named files, and has start run its guest.
func begin(ctx context.Context, v *vmm.VMM, files []string, start func(api) error) error {
	if err := v.Admit(append(files, vmm.ImageFile, vmm.DiskFile)); err != nil {
		return err
	}
	a := newAPI(v.Socket(vmm.ControlSocket), v.Ended())
	defer a.Close()
	if err := start(a); err != nil {
		return err
	}
	if err := v.Settle(); err != nil {
		return err
	}
	return a.imposeRates(ctx, v.Rates)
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
	pieces := memory.DecodePieces(request.GetSource().GetPatches())
	if len(pieces) > 0 && !v.Trapped {
		return errdefs.Unavailable.Errorf("this VMM was launched by a plugin that cannot patch its memory")
	}
	patches, err := vmm.ReadPatches(pieces)
	if err != nil {
		return err
	}
	return begin(ctx, v, []string{vmm.StateFile, vmm.MemoryFile}, func(a api) error {
		return v.WhileHeld(func() error {
			return a.send(ctx, http.MethodPut, "/snapshot/load", loadRequest(backend, cmp.Or(v.Link.Tap, tapName), true), nil)
		}, func() error { return patches.Apply(v.Pid(), request.GetMachine().GetMemoryMib()<<20) })
	})
}

func loadRequest(backend, tap string, tracked bool) map[string]any {
	return map[string]any{
		"snapshot_path":     vmm.StateFile,
		"mem_backend":       map[string]string{"backend_type": backend, "backend_path": vmm.MemoryFile},
		"network_overrides": []map[string]string{{"iface_id": "eth0", "host_dev_name": tap}},
		"track_dirty_pages": tracked,
		"resume_vm":         true,
	}
}

// imposeRates is for a guest that has just begun, or is about to be resumed.
func (a api) imposeRates(ctx context.Context, rates *hypervisor.Rates) error {
	return a.setRates(ctx, rates, bucket)
}

// liftRates is for a paused guest. Its state would hold them, and pass them on to every child.
func (a api) liftRates(ctx context.Context, rates *hypervisor.Rates) error {
	return a.setRates(ctx, rates, func(int64) *models.TokenBucket { return bucket(0) })
}

// bucket holds a second's worth. One of size 0 is no limit.
func bucket(perSecond int64) *models.TokenBucket {
	return &models.TokenBucket{Size: &perSecond, RefillTime: new(time.Second.Milliseconds())}
}

// setRates makes no call for a device that has no limit.
func (a api) setRates(ctx context.Context, rates *hypervisor.Rates, bucketFor func(int64) *models.TokenBucket) error {
	if rates.GetDiskBytes() > 0 || rates.GetDiskOperations() > 0 {
		limiter := &models.RateLimiter{Bandwidth: bucketFor(rates.GetDiskBytes()), Ops: bucketFor(rates.GetDiskOperations())}
		if err := a.send(ctx, http.MethodPatch, "/drives/"+vmm.DiskFile, models.PartialDrive{DriveID: new(vmm.DiskFile), RateLimiter: limiter}, nil); err != nil {
			return err
		}
	}
	if rates.GetNetworkBytes() == 0 {
		return nil
	}
	limiter := &models.RateLimiter{Bandwidth: bucketFor(rates.GetNetworkBytes())}
	return a.send(ctx, http.MethodPatch, "/network-interfaces/eth0", models.PartialNetworkInterface{IfaceID: new("eth0"), RxRateLimiter: limiter, TxRateLimiter: limiter}, nil)
}
