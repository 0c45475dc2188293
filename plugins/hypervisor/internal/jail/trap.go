package jail

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/host"
)

// Trap holds a program at one ioctl, by seccomp's user notification, until this process lets it go on.
// It is for timing and not for security. Once it is closed, or this process has ended, that ioctl fails.
type Trap struct {
	Request  uint32
	listener *os.File
}

// The kernel's struct seccomp_notif and struct seccomp_notif_resp.
type (
	notification struct {
		id uint64
		_  [72]byte
	}
	response struct {
		id    uint64
		_     int64
		errno int32
		flags uint32
	}
)

// Install is for a spare thread that will start the program in no jail.
func (t *Trap) Install() error {
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	return install(program{load(numberAt)}, t)
}

// CanTrap is false before Linux 5.5, and under a container manager that has a listener of its own.
func CanTrap() bool {
	t := &Trap{}
	if host.OnSpareThread(t.Install) != nil {
		return false
	}
	defer t.Close()
	// The kernel checks the flag before it looks for the id.
	return errors.Is(respond(t.listener.Fd(), response{flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}), unix.ENOENT)
}

func respond(listener uintptr, answer response) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, listener, unix.SECCOMP_IOCTL_NOTIF_SEND, uintptr(unsafe.Pointer(&answer))); errno != 0 {
		return errno
	}
	return nil
}

// During runs call, which makes the program reach the trap. work runs while the program is held there, which fails if work does.
func (t *Trap) During(call, work func() error) error {
	raw, err := t.listener.SyscallConn()
	if err != nil {
		return err
	}
	// A signal makes the program come again.
	once, outcome := sync.OnceValue(work), errors.New("the VMM did not stop where it was expected to")
	var answering sync.WaitGroup
	answering.Go(func() {
		_ = raw.Read(func(listener uintptr) bool {
			for IsReadable(listener) { // or the receive would block
				var held notification
				if _, _, errno := unix.Syscall(unix.SYS_IOCTL, listener, unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&held))); errno != 0 {
					continue
				}
				answer := response{id: held.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}
				if outcome = once(); outcome != nil {
					answer, outcome = response{id: held.id, errno: -int32(unix.EIO)}, fmt.Errorf("%w: %w", errHeld, outcome)
				}
				_ = respond(listener, answer) // it has been killed, or comes again
			}
			return false
		})
	})
	err = call()
	t.Close()
	if answering.Wait(); err == nil || errors.Is(outcome, errHeld) {
		return outcome
	}
	return err
}

var errHeld = errors.New("preparing the VMM")

// IsReadable polls a descriptor without waiting.
func IsReadable(fd uintptr) bool {
	polled := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	for {
		if _, err := unix.Poll(polled, 0); !errors.Is(err, unix.EINTR) {
			return polled[0].Revents&unix.POLLIN != 0
		}
	}
}

// Close may be repeated, and called on a nil Trap.
func (t *Trap) Close() {
	if t != nil {
		t.listener.Close()
	}
}
