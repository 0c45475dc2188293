package qemu

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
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
	theirs, err := callIn(m.pid, unix.SYS_USERFAULTFD, unix.O_CLOEXEC|uffdUserModeOnly)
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

// callIn makes a system call in another process. It passes over the first thread, whose stops would reach whoever waits for the process.
func callIn(pid int, number, argument uint64) (result int, err error) {
	names, err := fsutil.Names(fmt.Sprintf("/proc/%d/task", pid))
	if err != nil {
		return 0, err
	}
	runtime.LockOSThread() // a tracer is a thread
	defer runtime.UnlockOSThread()
	err = errors.New("it has only one thread")
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return name == strconv.Itoa(pid) }) {
		tid, _ := strconv.Atoi(name)
		if result, err = tracee(tid).call(number, argument); !errors.Is(err, errNotWaiting) && !errors.Is(err, unix.ESRCH) {
			break
		}
	}
	return result, err
}

var errNotWaiting = errors.New("no thread waits in a system call")

// tracee is a thread's id.
type tracee int

// call runs the instruction in which the thread waits once more, with other registers. The wait then starts again, as after a signal.
func (t tracee) call(number, argument uint64) (result int, err error) {
	tid := int(t)
	if err := unix.PtraceSeize(tid); err != nil {
		return 0, err
	}
	var signal unix.Signal
	defer func() {
		_, _, _ = unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_DETACH, uintptr(tid), 0, uintptr(signal), 0, 0)
	}()
	if signal, err = t.stopAfter(unix.PtraceInterrupt); err != nil {
		return 0, err
	}
	var saved unix.PtraceRegs
	if err := unix.PtraceGetRegs(tid, &saved); err != nil {
		return 0, err
	} else if signal != 0 || int64(saved.Orig_rax) != unix.SYS_FUTEX {
		return 0, errNotWaiting
	}
	const instructionLength, noCall = 2, ^uint64(0)
	registers := saved
	registers.Rip, registers.Rax, registers.Rdi, registers.Orig_rax = saved.Rip-instructionLength, number, argument, noCall
	if err := unix.PtraceSetRegs(tid, &registers); err != nil {
		return 0, err
	}
	signal, err = t.stopAfter(unix.PtraceSingleStep)
	if err = errors.Join(err, unix.PtraceGetRegs(tid, &registers), unix.PtraceSetRegs(tid, &saved)); err != nil {
		return 0, err
	} else if signal != 0 || registers.Rip != saved.Rip {
		return 0, errNotWaiting
	} else if result = int(int64(registers.Rax)); result < 0 {
		return 0, unix.Errno(-result)
	}
	return result, nil
}

// stopAfter returns the signal that has stopped the thread in place of the request, if any did. That is to be passed on.
func (t tracee) stopAfter(request func(tid int) error) (unix.Signal, error) {
	var status unix.WaitStatus
	_ = request(int(t)) // it fails if the thread has ended, which must be waited for too
	_, err := unix.Wait4(int(t), &status, unix.WALL, nil)
	for errors.Is(err, unix.EINTR) {
		_, err = unix.Wait4(int(t), &status, unix.WALL, nil)
	}
	switch {
	case err != nil:
		return 0, err
	case !status.Stopped():
		return 0, unix.ESRCH
	case status.StopSignal() == unix.SIGTRAP:
		return 0, nil
	}
	return status.StopSignal(), nil
}
