package jail

import (
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// refusedCalls are open to any user, of no use to a VMM, and a usual way into the kernel or another process.
var refusedCalls = []uint32{
	unix.SYS_PTRACE, unix.SYS_PROCESS_VM_READV, unix.SYS_PROCESS_VM_WRITEV, unix.SYS_PIDFD_GETFD,
	unix.SYS_BPF, unix.SYS_PERF_EVENT_OPEN, unix.SYS_IO_URING_SETUP,
	unix.SYS_KEYCTL, unix.SYS_ADD_KEY, unix.SYS_REQUEST_KEY,
}

// Offsets in the kernel's struct seccomp_data.
const numberAt, architectureAt, argumentsAt, argumentSize = 0, 4, 16, 8

const (
	refuse = unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)
	// returnZero skips the call, which then seems to have given descriptor 0.
	returnZero = unix.SECCOMP_RET_ERRNO
	x32Calls   = 0x40000000
	largeFile  = 0o100000
)

type program = []unix.SockFilter

func load(offset uint32) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}
}

func answer(action uint32) unix.SockFilter { return unix.SockFilter{Code: unix.BPF_RET, K: action} }

func when(comparison uint16, value uint32, then ...unix.SockFilter) program {
	return append(program{{Code: unix.BPF_JMP | comparison, K: value, Jf: uint8(len(then))}}, then...)
}

// byArgument answers a call by whether the masked bits of an argument have a value.
func byArgument(call, index, mask, value, matching, otherwise uint32) program {
	decide := program{load(argumentsAt + index*argumentSize), {Code: unix.BPF_ALU | unix.BPF_AND, K: mask}}
	decide = append(decide, when(unix.BPF_JEQ, value, answer(matching))...)
	return when(unix.BPF_JEQ, call, append(decide, answer(otherwise))...)
}

// installFilter applies to the calling thread and its children, beneath any filter that the program adds.
func installFilter(inputForWriting bool, trap *Trap) error {
	filter := program{
		load(architectureAt), {Code: unix.BPF_JMP | unix.BPF_JEQ, K: unix.AUDIT_ARCH_X86_64, Jt: 1}, answer(unix.SECCOMP_RET_KILL_PROCESS),
		load(numberAt),
	}
	filter = append(filter, when(unix.BPF_JGE, x32Calls, answer(refuse))...)
	for _, call := range refusedCalls {
		filter = append(filter, when(unix.BPF_JEQ, call, answer(refuse))...)
	}
	for _, call := range []uint32{unix.SYS_UNSHARE, unix.SYS_SETNS} {
		const keyAt = argumentsAt + 2*argumentSize
		high := append(program{load(keyAt + 4)}, when(unix.BPF_JEQ, uint32(starterKey>>32), answer(unix.SECCOMP_RET_ALLOW))...)
		low := append(program{load(keyAt)}, when(unix.BPF_JEQ, uint32(starterKey), high...)...)
		filter = append(filter, when(unix.BPF_JEQ, call, append(low, answer(refuse))...)...)
	}
	// In a tap's namespace, any other socket would be a way round the guest's policy.
	for _, call := range []uint32{unix.SYS_SOCKET, unix.SYS_SOCKETPAIR} {
		filter = append(filter, byArgument(call, 0, ^uint32(0), unix.AF_UNIX, unix.SECCOMP_RET_ALLOW, refuse)...)
	}
	// QEMU opens its memory for writing even to map it privately, which a read-only descriptor
	// allows as well. It is the one file that it opens without O_CLOEXEC.
	if inputForWriting {
		filter = append(filter, byArgument(unix.SYS_OPEN, 1, ^uint32(largeFile), unix.O_RDWR, returnZero, unix.SECCOMP_RET_ALLOW)...)
		filter = append(filter, byArgument(unix.SYS_OPENAT, 2, ^uint32(largeFile), unix.O_RDWR, returnZero, unix.SECCOMP_RET_ALLOW)...)
	}
	return install(filter, trap)
}

// install ends a filter that has the call's number loaded. trap may be nil.
func install(filter program, trap *Trap) error {
	var flags uintptr
	if trap != nil {
		flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER
		filter = append(filter, byArgument(unix.SYS_IOCTL, 1, ^uint32(0), trap.Request, unix.SECCOMP_RET_USER_NOTIF, unix.SECCOMP_RET_ALLOW)...)
	}
	filter = append(filter, answer(unix.SECCOMP_RET_ALLOW))
	header := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	listener, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(header)))
	if errno != 0 {
		return fmt.Errorf("installing the seccomp filter: %w", errno)
	}
	if trap != nil {
		_ = unix.SetNonblock(int(listener), true) // hands the wait to Go's poller
		trap.listener = os.NewFile(listener, "seccomp listener")
	}
	return nil
}
