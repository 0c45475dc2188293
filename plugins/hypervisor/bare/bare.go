// Package bare runs a VMM with nothing around it: no jail, cgroup, network, record or check.
// That is the floor with which `forkd bench` compares forkd, and no way to run a sandbox.
package bare

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// Guest is a snapshot's files, and a disk of its own.
type Guest struct {
	// Dir is an empty directory for the VMM.
	Dir           string
	Machine       *hypervisor.Machine
	State, Memory string
	// Diffable is for a VM whose Diff will be called. Tracking pages slows some VMMs down.
	Diffable bool
}

// Prepare does all that can be done before the clock starts.
func (g Guest) Prepare() error {
	for name, target := range map[string]string{
		vmm.ImageFile: g.Machine.GetImage(), vmm.DiskFile: g.Machine.GetDisk(), vmm.StateFile: g.State, vmm.MemoryFile: g.Memory,
	} {
		if err := os.Symlink(target, g.Path(name)); err != nil {
			return err
		}
	}
	return nil
}

// Path returns a file in the VMM's directory.
func (g Guest) Path(name string) string { return filepath.Join(g.Dir, name) }

// VM is a restored guest, or one that will be in a moment.
type VM struct {
	Process *exec.Cmd
	// Channel is a Unix socket, which takes Firecracker's greeting if Vsock is set.
	Channel string
	Vsock   bool
	// Diff pauses the guest, writes its devices and changed pages to a directory, resumes it, and returns how long that took.
	Diff func(ctx context.Context, dir string) (time.Duration, error)
}

// Stop ends the VMM.
func (v *VM) Stop() {
	_ = v.Process.Process.Kill()
	_ = v.Process.Wait()
}

// Restore starts a prepared guest.
type Restore func(context.Context, Guest) (*VM, error)
