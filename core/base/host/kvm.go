package host

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/errdefs"
)

// From linux/kvm.h.
const (
	kvmCreateVM            = 0xae01
	kvmCreateVCPU          = 0xae41
	kvmSetUserMemoryRegion = 0x4020ae46
	kvmSetTSSAddr          = 0xae47
	kvmRun                 = 0xae80
	kvmExitHalt            = 5
	exitReasonOffset       = 8
)

// CheckKVM returns why this user cannot run guests on KVM, or nil. The device's
// presence proves nothing: under PVM it creates VMs in which a stock kernel dies.
func CheckKVM() error {
	flags := strings.Fields(cpuField("flags"))
	if !slices.Contains(flags, "vmx") && !slices.Contains(flags, "svm") {
		return errdefs.Unsupported.Errorf("the CPU offers no hardware virtualisation (no vmx or svm flag): " +
			"turn it on in the firmware, or use a host with nested virtualisation")
	}
	device, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	switch {
	case errors.Is(err, os.ErrNotExist):
		return errdefs.Unsupported.Errorf("/dev/kvm is missing: load the module kvm_intel or kvm_amd, or pass the device into the container")
	case errors.Is(err, os.ErrPermission):
		return errdefs.Unsupported.Errorf("this user may not open /dev/kvm: run `sudo usermod -aG kvm $USER` and log in again")
	case err == nil:
		defer device.Close()
		err = runTinyGuest(device.Fd())
	}
	if err != nil {
		return errdefs.Unsupported.Errorf("/dev/kvm cannot run a guest: %w", err)
	}
	return nil
}

// runTinyGuest runs one instruction, hlt, at the reset vector.
func runTinyGuest(kvm uintptr) error {
	const pageSize, resetVector, hlt = 4096, 0xfffffff0, 0xf4
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	vm, err := ioctl(kvm, kvmCreateVM, 0)
	if err != nil {
		return fmt.Errorf("creating a VM: %w", err)
	}
	defer unix.Close(int(vm))
	code, err := unix.Mmap(-1, 0, pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANON)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(code) }()
	code[resetVector%pageSize] = hlt
	region := struct {
		slot, flags              uint32
		guest, size, hostAddress uint64
	}{guest: resetVector &^ (pageSize - 1), size: pageSize, hostAddress: uint64(uintptr(unsafe.Pointer(&code[0])))}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, vm, kvmSetUserMemoryRegion, uintptr(unsafe.Pointer(&region))); errno != 0 {
		return fmt.Errorf("giving it memory: %w", errno)
	}
	if _, err := ioctl(vm, kvmSetTSSAddr, 0xfffbd000); err != nil {
		return fmt.Errorf("placing its task segment: %w", err)
	}
	cpu, err := ioctl(vm, kvmCreateVCPU, 0)
	if err != nil {
		return fmt.Errorf("creating a vCPU: %w", err)
	}
	defer unix.Close(int(cpu))
	state, err := unix.Mmap(int(cpu), 0, pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(state) }()
	if _, err := ioctl(cpu, kvmRun, 0); err != nil {
		return fmt.Errorf("running it: %w", err)
	}
	if reason := binary.LittleEndian.Uint32(state[exitReasonOffset:]); reason != kvmExitHalt {
		return fmt.Errorf("it stopped with exit reason %d", reason)
	}
	return nil
}

func ioctl(fd, request, argument uintptr) (uintptr, error) {
	for {
		result, _, errno := unix.Syscall(unix.SYS_IOCTL, fd, request, argument)
		if errno == 0 {
			return result, nil
		}
		if errno != unix.EINTR {
			return 0, errno
		}
	}
}
