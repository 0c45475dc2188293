package qemu

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
)

// onlyAncestorsTrace reports whether Yama would keep a later run of this plugin out of the memory of the VMMs that this one starts.
func onlyAncestorsTrace() bool {
	return os.Geteuid() != 0 && fsutil.Text("/proc/sys/kernel/yama/ptrace_scope") == "1"
}

// admitSuccessors opens a QEMU to its user's other processes, which could read its guest through the daemon anyway.
// Call it before the guest runs, when the threads of its vCPUs are sure to wait.
func (d *driver) admitSuccessors(pid int) {
	if !d.yama {
		return
	} else if _, err := callIn(pid, unix.SYS_PRCTL, unix.PR_SET_PTRACER, unix.PR_SET_PTRACER_ANY); err != nil {
		slog.Warn("this guest cannot be forked or paused after a restart of the daemon", "pid", pid, "cause", err)
	}
}

// callIn makes a system call in another process. It passes over the first thread, whose stops would reach whoever waits for the process.
func callIn(pid int, number, first, second uint64) (result int, err error) {
	names, err := fsutil.Names(fmt.Sprintf("/proc/%d/task", pid))
	if err != nil {
		return 0, err
	}
	runtime.LockOSThread() // a tracer is a thread
	defer runtime.UnlockOSThread()
	err = errors.New("it has only one thread")
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return name == strconv.Itoa(pid) }) {
		tid, _ := strconv.Atoi(name)
		if result, err = tracee(tid).call(number, first, second); !errors.Is(err, errNotWaiting) && !errors.Is(err, unix.ESRCH) {
			break
		}
	}
	return result, err
}

var errNotWaiting = errors.New("no thread waits in a system call")

// tracee is a thread's id.
type tracee int

// call runs the instruction in which the thread waits once more, with other registers. The wait then starts again, as after a signal.
func (t tracee) call(number, first, second uint64) (result int, err error) {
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
	registers.Rip, registers.Rax, registers.Rdi, registers.Rsi, registers.Orig_rax = saved.Rip-instructionLength, number, first, second, noCall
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
