package qemu

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// QEMU tells nobody which pages its guest has changed. From Linux 6.7 the kernel does, for memory that is
// registered with a userfaultfd. Only a process itself can make one, so one of QEMU's threads is borrowed for that call.

// From linux/userfaultfd.h.
const (
	uffdUserModeOnly = 1
	uffdAPI          = 0xaa
	ioctlAPI         = 0xc018aa3f
	ioctlRegister    = 0xc020aa00
	modeWriteProtect = 2
	// With these, the kernel lifts a page's protection at the first write, and wakes nobody.
	featureUnpopulated, featureAsync = 1 << 13, 1 << 15
)

// track makes changedPages and forgetChanges work for as long as the process lives.
func (m mapping) track() error {
	// Tried on one of our own first, so that QEMU is left alone where it cannot work.
	own, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC|uffdUserModeOnly, 0, 0)
	if errno != 0 {
		return fmt.Errorf("userfaultfd: %w", errno)
	}
	defer unix.Close(int(own))
	if err := enableAsync(int(own)); err != nil {
		return fmt.Errorf("it needs Linux 6.7: %w", err)
	}
	process, err := unix.PidfdOpen(m.pid, 0)
	if err != nil {
		return err
	}
	defer unix.Close(process)
	theirs, err := callIn(m.pid, unix.SYS_USERFAULTFD, unix.O_CLOEXEC|uffdUserModeOnly, 0)
	if err != nil {
		return fmt.Errorf("making a userfaultfd in QEMU: %w", err)
	}
	fd, err := unix.PidfdGetfd(process, theirs, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := enableAsync(fd); err != nil {
		return err
	}
	err = ioctl(fd, ioctlRegister, &[4]uint64{uint64(m.address), uint64(m.size), modeWriteProtect})
	if errors.Is(err, unix.EBUSY) { // an earlier run of the plugin has done all this
		return nil
	}
	return err
}

func enableAsync(fd int) error {
	return ioctl(fd, ioctlAPI, &[4]uint64{uffdAPI, featureUnpopulated | featureAsync})
}

func ioctl(fd int, number uintptr, request *[4]uint64) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), number, uintptr(unsafe.Pointer(request))); errno != 0 {
		return errno
	}
	return nil
}
