package firecracker

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/hypervisor/internal/jail"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// oldestVersion has the last of the fixes to the restore path, which every fork takes.
var oldestVersion = []int{1, 16, 1}

// find passes over one on PATH that is too old.
func (d *driver) find() (version string, err error) {
	candidates := []string{d.program}
	if d.program == "" && d.fallback != "" {
		candidates = append(candidates, d.fallback)
	}
	for _, candidate := range candidates {
		var program string
		if program, err = host.FindProgram(candidate, "firecracker"); err != nil {
			err = errdefs.NotFound.Errorf("%w: `forkd setup` fetches Firecracker", err)
		} else if version, err = versionOf(program); err == nil {
			d.program = program
			break
		}
	}
	return version, err
}

func checkHost() error {
	if err := host.CheckKVM(); err != nil {
		return errdefs.Unsupported.Errorf("Firecracker needs KVM, and %w", err)
	}
	return checkIsolatedLink()
}

// IsMissing reports whether this user could run Firecracker here, and the settings lead to none that is recent enough.
func IsMissing(settings map[string]string) bool {
	if checkHost() != nil {
		return false
	}
	_, err := (&driver{program: settings["path"], fallback: settings["fallback"]}).find()
	return err != nil
}

func (d *driver) Probe() (*hypervisor.Info, error) {
	if err := checkHost(); err != nil {
		return nil, err
	}
	version, err := d.find()
	if err != nil {
		return nil, err
	}
	format, err := d.StateFormat()
	if err != nil {
		return nil, err
	}
	// From 2 on, Yama keeps a parent out of its child's memory.
	d.patches = jail.CanTrap() && fsutil.Text("/proc/sys/kernel/yama/ptrace_scope") < "2"
	return &hypervisor.Info{
		Patches:       d.patches,
		FreesPages:    true,
		Cgroups:       true,
		DiskRates:     true,
		NetworkRates:  true,
		FilterWarning: d.filterWarning(),
		Version:       version,
		Isolation:     hypervisor.Isolation_ISOLATION_KVM,
		StateFormat:   format,
		Cpu:           host.CPUModel(),
		SourceKinds:   []memory.SourceKind{memory.SourceKind_SOURCE_KIND_FILE, memory.SourceKind_SOURCE_KIND_FAULT_HANDLER},
		LinkKinds:     []network.LinkKind{network.LinkKind_LINK_KIND_ISOLATED, network.LinkKind_LINK_KIND_TAP, network.LinkKind_LINK_KIND_ENDPOINT},
	}, nil
}

func (d *driver) StateFormat() (string, error) {
	// Run as a VMM would be, to learn whether the host allows that.
	command := exec.Command(d.program, "--snapshot-version")
	command.SysProcAttr = new(isolatedLink())
	output, err := command.Output()
	if err != nil {
		return "", errdefs.Unsupported.Errorf("Firecracker cannot be given a network namespace of its own (%w): run as root, or allow user namespaces", err)
	}
	format, _, _ := strings.Cut(strings.TrimPrefix(string(output), "v"), ".")
	return "Firecracker state " + format, nil
}

func versionOf(program string) (string, error) {
	output, _ := exec.Command(program, "--version").Output()
	found := make([]int, 3)
	if _, err := fmt.Sscanf(string(output), "Firecracker v%d.%d.%d", &found[0], &found[1], &found[2]); err != nil {
		return "", errdefs.Unsupported.Errorf("%s does not report a Firecracker version: it printed %.80q", program, output)
	}
	version := fmt.Sprintf("%d.%d.%d", found[0], found[1], found[2])
	if slices.Compare(found, oldestVersion) < 0 {
		return "", errdefs.Unsupported.Errorf("%s is Firecracker %s, and forkd needs %d.%d.%d or later",
			program, version, oldestVersion[0], oldestVersion[1], oldestVersion[2])
	}
	return version, nil
}

// isolatedLink starts the VMM in an empty network namespace. Firecracker makes
// its own tap there, which ends with the process, and stays down unless the link is an endpoint.
func isolatedLink() syscall.SysProcAttr {
	if os.Geteuid() == 0 {
		return syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
	}
	return syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWNET | unix.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
}

const faultDevice = "/dev/userfaultfd"

// checkFaultAccess is for hosts before Linux 6.1, which have no device to put in a jail.
func checkFaultAccess(v *vmm.VMM) error {
	if !v.Jailed() || fsutil.Exists(faultDevice) {
		return nil
	}
	if fsutil.Text("/proc/sys/vm/unprivileged_userfaultfd") == "0" {
		return errdefs.Unsupported.Errorf("a VMM in a jail cannot have a userfaultfd without %s: "+
			"run `sysctl vm.unprivileged_userfaultfd=1`, or choose the memory backend mmap", faultDevice)
	}
	return nil
}

func checkIsolatedLink() error {
	if err := unix.Access("/dev/net/tun", unix.R_OK|unix.W_OK); err != nil {
		return errdefs.Unsupported.Errorf("Firecracker needs /dev/net/tun (%w): load the module tun, and give the device its usual mode 0666", err)
	}
	if os.Geteuid() != 0 && fsutil.Text("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1" {
		return errdefs.Unsupported.Errorf("AppArmor keeps plain users from making Firecracker's tap: run as root, " +
			"or set kernel.apparmor_restrict_unprivileged_userns=0")
	}
	return nil
}
