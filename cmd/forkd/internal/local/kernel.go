package local

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/containerd/cgroups/v3"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/backend"
)

// enoughSharedMemory is what lets Firecracker's captures pass through /dev/shm up to their largest size.
const enoughSharedMemory = 1 << 30

// kernelSettings are those that break or slow forkd, and what it matters to.
type kernelSettings struct {
	release, ptraceScope, nxHugePages, mounts string
	sharedMemory                              int64
	hypervisor                                string
	kvm, root, jailed, unified                bool
}

func readKernelSettings(cfg config.Config, set *backend.Set) kernelSettings {
	sharedMemory, _ := fsutil.FreeSpace("/dev/shm")
	return kernelSettings{
		release: host.KernelRelease(), ptraceScope: fsutil.Text("/proc/sys/kernel/yama/ptrace_scope"),
		nxHugePages: fsutil.Text("/sys/module/kvm/parameters/nx_huge_pages"), mounts: fsutil.Text("/proc/self/mounts"), sharedMemory: sharedMemory,
		hypervisor: set.Hypervisor.Name, kvm: !set.Emulated(), root: os.Geteuid() == 0, jailed: vm.CheckJails(cfg, set) == nil, unified: cgroups.Mode() == cgroups.Unified,
	}
}

func (r *report) addKernel(k kernelSettings) {
	verdict, err := k.checkYama()
	r.add("yama", "lets forkd reach the memory of its VMMs", err, verdict)
	if k.kvm {
		r.add("cgroup lock", "does not hold up spawns", k.checkCgroupLock(), Warn)
	}
	if k.hypervisor == "firecracker" && k.jailed {
		r.add("/dev/shm", "has space for captures", k.checkSharedMemory(), Warn)
	}
}

func (k kernelSettings) checkYama() (Verdict, error) {
	fix := "run `sudo sysctl kernel.yama.ptrace_scope=1`"
	if k.ptraceScope == "3" {
		fix = "set kernel.yama.ptrace_scope=1 in /etc/sysctl.d, and reboot"
	}
	switch {
	case k.ptraceScope < "2", k.hypervisor == "qemu" && k.root && k.ptraceScope == "2":
		return OK, nil
	case k.hypervisor == "qemu":
		return Fail, fmt.Errorf("ptrace_scope is %s, so no guest of QEMU's can be saved: %s", k.ptraceScope, fix)
	}
	return Warn, fmt.Errorf("ptrace_scope is %s, so forks share less memory: %s", k.ptraceScope, fix)
}

// checkCgroupLock follows Firecracker's advice for production hosts. From Linux 6.1, a process's move between cgroups waits for every CPU.
func (k kernelSettings) checkCgroupLock() error {
	version := make([]int, 2)
	_, _ = fmt.Sscanf(k.release, "%d.%d", &version[0], &version[1])
	switch {
	case slices.Compare(version, []int{6, 1}) < 0, k.nxHugePages == "never", strings.Contains(k.mounts, "favordynmods"):
		return nil
	case k.unified:
		return errors.New("each spawn may wait some milliseconds for it: run `sudo mount -o remount,favordynmods /sys/fs/cgroup`")
	}
	return errors.New("each spawn may wait some milliseconds for it: add cgroup_favordynmods=true to the kernel's command line")
}

func (k kernelSettings) checkSharedMemory() error {
	if k.sharedMemory >= enoughSharedMemory {
		return nil
	}
	return fmt.Errorf("it has %d MiB free, so larger forks and branches wait for the disk while their guest is stopped: run `sudo mount -o remount,size=2G /dev/shm`", k.sharedMemory>>20)
}
