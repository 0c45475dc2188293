package firecracker

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/plugins/hypervisor/bare"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// bareTimeout ends the wait for a VMM that has died before it had a socket.
const bareTimeout = time.Minute

type bareDriver struct {
	*driver
	// taps is the one namespace of all the VMMs' taps, since a snapshot's NIC needs one. Only root can make it.
	taps  *os.File
	count atomic.Int64
}

// Bare takes the settings of New.
func Bare(settings map[string]string) (bare.Restore, error) {
	d := &bareDriver{driver: &driver{program: settings["path"], fallback: settings["fallback"]}}
	_, err := d.Probe()
	if err == nil && os.Geteuid() == 0 {
		d.taps, err = host.NewNetworkNamespace()
	}
	return d.restore, err
}

func (d *bareDriver) restore(ctx context.Context, guest bare.Guest) (*bare.VM, error) {
	cmd := exec.Command(d.program, "--api-sock", vmm.ControlSocket, "--level", "Off", "--no-seccomp")
	cmd.Dir, cmd.SysProcAttr = guest.Dir, &syscall.SysProcAttr{Setpgid: true}
	var err error
	if d.taps != nil {
		err = host.InNetworkNamespace(d.taps, cmd.Start)
	} else {
		cmd.SysProcAttr = new(isolatedLink())
		err = cmd.Start()
	}
	if err != nil {
		return nil, err
	}
	a := newAPI(guest.Path(vmm.ControlSocket), nil)
	vm := &bare.VM{Process: cmd, Channel: guest.Path(vmm.ChannelSocket), Vsock: true, Diff: a.diffBare}
	ctx, cancel := context.WithTimeout(ctx, bareTimeout)
	defer cancel()
	if err := a.send(ctx, http.MethodPut, "/snapshot/load", loadRequest("File", fmt.Sprint("tap", d.count.Add(1)), guest.Diffable), nil); err != nil {
		vm.Stop()
		return nil, err
	}
	return vm, nil
}

func (a api) diffBare(ctx context.Context, dir string) (time.Duration, error) {
	state, memory, began := filepath.Join(dir, vmm.StateFile), filepath.Join(dir, vmm.MemoryFile), time.Now()
	err := errors.Join(a.setState(ctx, models.VMStatePaused),
		a.createSnapshot(ctx, models.SnapshotCreateParamsSnapshotTypeDiff, state, memory), a.setState(ctx, models.VMStateResumed))
	return time.Since(began), err
}

// StartCPU starts a Firecracker in dir, and returns the CPU time that it has used when its API answers. It needs no KVM.
func StartCPU(ctx context.Context, settings map[string]string, dir string) (time.Duration, error) {
	d, socket := &driver{program: settings["path"], fallback: settings["fallback"]}, filepath.Join(dir, vmm.ControlSocket)
	if _, err := d.find(); err != nil {
		return 0, err
	}
	cmd := exec.Command(d.program, "--api-sock", vmm.ControlSocket, "--level", "Off")
	cmd.Dir = dir
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	defer os.Remove(socket)
	defer (&bare.VM{Process: cmd}).Stop()
	a := newAPI(socket, nil)
	defer a.Close()
	ctx, cancel := context.WithTimeout(ctx, bareTimeout)
	defer cancel()
	_, err := a.paused(ctx)
	return host.CPUTime(cmd.Process.Pid), err
}
