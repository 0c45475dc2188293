package uffd

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	devicePath = "/dev/userfaultfd"
	sysctlPath = "/proc/sys/vm/unprivileged_userfaultfd"
)

// checkAccess asks for a userfaultfd that takes the kernel's faults, which KVM's are.
func checkAccess() error { return checkAccessAt(devicePath, sysctlPath, os.Geteuid() == 0) }

// checkAccessAt goes Firecracker's way: the device if there is one, and only otherwise the system call.
func checkAccessAt(device, sysctl string, root bool) error {
	file, err := os.OpenFile(device, os.O_RDWR, 0)
	if err == nil {
		defer file.Close()
		err = discard(unix.Syscall(unix.SYS_IOCTL, file.Fd(), ioctlNew, unix.O_CLOEXEC))
	}
	if err == nil {
		return nil
	}
	if !errors.Is(err, os.ErrNotExist) {
		return errdefs.Unsupported.Errorf("this user cannot use %s (%w): allow it with `sudo setfacl -m u:$USER:rw %[1]s`, or choose the memory backend mmap", device, err)
	}
	err = discard(unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC, 0, 0))
	if errors.Is(err, unix.ENOSYS) {
		return errdefs.Unsupported.Errorf("this kernel has no userfaultfd: boot one with CONFIG_USERFAULTFD, or choose the memory backend mmap")
	}
	// A plain user's VMM runs in a user namespace, where this process's capabilities do not count.
	if !root && fsutil.Text(sysctl) == "0" {
		err = unix.EPERM
	}
	if err != nil {
		return errdefs.Unsupported.Errorf("this user cannot have a userfaultfd (%w): allow it with `sudo sysctl vm.unprivileged_userfaultfd=1`, or choose the memory backend mmap", err)
	}
	return nil
}

// discard closes the descriptor that a system call returned.
func discard(fd, _ uintptr, errno unix.Errno) error {
	if errno != 0 {
		return errno
	}
	return unix.Close(int(fd))
}
