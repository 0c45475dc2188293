package user

import (
	"errors"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const packetSocket = unix.SOCK_RAW | unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK

// errand is all that the child of packetSocketIn needs, since it may allocate nothing.
type errand struct {
	// users is the namespace that owns network, or 0 if that is this process's own.
	users, network uintptr
	// result is a descriptor that it replaces with the socket.
	result uintptr
	// It writes one to the file switchOff.
	switchOff, one *byte
}

// packetSocketIn opens a packet socket in a network namespace, and turns IPv6 off there.
//
// A plain user must first join the user namespace that owns it, which the kernel
// refuses to a process with threads. So a child does it, which shares this
// process's descriptors and makes nothing but system calls.
func packetSocketIn(namespace *os.File) (int, error) {
	users, err := unix.IoctlRetInt(int(namespace.Fd()), unix.NS_GET_USERNS)
	if err != nil {
		return 0, err
	}
	defer unix.Close(users)
	var theirs, ours unix.Stat_t
	if err := errors.Join(unix.Fstat(users, &theirs), unix.Stat("/proc/self/ns/user", &ours)); err != nil {
		return 0, err
	}
	result, err := unix.FcntlInt(namespace.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	e := &errand{
		network: namespace.Fd(), result: uintptr(result),
		switchOff: unsafe.StringData("/proc/sys/net/ipv6/conf/all/disable_ipv6\x00"), one: unsafe.StringData("1"),
	}
	if theirs.Ino != ours.Ino {
		e.users = uintptr(users)
	}
	if err := e.run(); err != nil {
		unix.Close(result)
		return 0, err
	}
	return result, nil
}

func (e *errand) run() error {
	// No signal handler of Go's may run in the child.
	runtime.LockOSThread()
	all, before := unix.Sigset_t{Val: [16]uint64{^uint64(0)}}, unix.Sigset_t{}
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &all, &before)
	pid, errno := e.fork()
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil)
	runtime.UnlockOSThread()
	if errno != 0 {
		return errno
	}
	var status unix.WaitStatus
	for {
		switch _, err := unix.Wait4(int(pid), &status, 0, nil); {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return err
		case !status.Exited():
			return unix.ECANCELED
		case status.ExitStatus() != 0:
			return unix.Errno(status.ExitStatus())
		default:
			return nil
		}
	}
}

// fork returns only in the parent. The child exits with its error's number.
//
//go:nosplit
//go:norace
//go:nocheckptr
func (e *errand) fork() (pid uintptr, errno syscall.Errno) {
	pid, _, errno = syscall.RawSyscall6(unix.SYS_CLONE, unix.CLONE_FILES|uintptr(unix.SIGCHLD), 0, 0, 0, 0, 0)
	if pid != 0 || errno != 0 {
		return pid, errno
	}
	var fd uintptr
	if e.users != 0 {
		_, _, errno = syscall.RawSyscall6(unix.SYS_SETNS, e.users, unix.CLONE_NEWUSER, 0, 0, 0, 0)
	}
	if errno == 0 {
		_, _, errno = syscall.RawSyscall6(unix.SYS_SETNS, e.network, unix.CLONE_NEWNET, 0, 0, 0, 0)
	}
	if errno == 0 {
		fd, _, errno = syscall.RawSyscall6(unix.SYS_SOCKET, unix.AF_PACKET, packetSocket, 0, 0, 0, 0)
	}
	if errno == 0 {
		_, _, errno = syscall.RawSyscall6(unix.SYS_DUP3, fd, e.result, unix.O_CLOEXEC, 0, 0, 0)
		_, _, _ = syscall.RawSyscall6(unix.SYS_CLOSE, fd, 0, 0, 0, 0, 0)
		// The file is absent on a host without IPv6. Its path is absolute, so it needs no directory.
		if fd, _, absent := syscall.RawSyscall6(unix.SYS_OPENAT, 0, uintptr(unsafe.Pointer(e.switchOff)), unix.O_WRONLY|unix.O_CLOEXEC, 0, 0, 0); absent == 0 {
			_, _, _ = syscall.RawSyscall6(unix.SYS_WRITE, fd, uintptr(unsafe.Pointer(e.one)), 1, 0, 0, 0)
			_, _, _ = syscall.RawSyscall6(unix.SYS_CLOSE, fd, 0, 0, 0, 0, 0)
		}
	}
	for {
		_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT_GROUP, uintptr(errno), 0, 0, 0, 0, 0)
	}
}
