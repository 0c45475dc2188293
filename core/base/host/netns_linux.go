package host

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
)

// NewNetworkNamespace makes an empty one. It lasts while its file, a socket or a process holds it.
func NewNetworkNamespace() (namespace *os.File, err error) {
	err = OnSpareThread(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("making a network namespace: %w", err)
		}
		namespace, err = os.Open("/proc/thread-self/ns/net")
		return err
	})
	return namespace, err
}

// InNetworkNamespace runs work in a network namespace. The sockets, devices and
// processes that it makes belong there; the goroutines that it starts do not.
func InNetworkNamespace(namespace *os.File, work func() error) error {
	return OnSpareThread(func() error {
		// Not by Fd: if the file were closed meanwhile, its number could be another namespace's.
		if err := fsutil.WithDescriptor(namespace, func(fd int) error { return unix.Setns(fd, unix.CLONE_NEWNET) }); err != nil {
			return fmt.Errorf("entering a network namespace: %w", err)
		}
		return work()
	})
}

// usualSlack is the kernel's, in nanoseconds.
const usualSlack = 50_000

// OnSpareThread lets work change its thread for good: the thread ends with it.
func OnSpareThread(work func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		// The first thread cannot end, and would keep a namespace alive. Holding it sends the work elsewhere.
		if unix.Gettid() == os.Getpid() {
			defer runtime.UnlockOSThread()
			done <- OnSpareThread(work)
			return
		}
		_ = unix.Prctl(unix.PR_SET_TIMERSLACK, usualSlack, 0, 0, 0) // it may have inherited that of SlowRuntimeMonitor
		done <- work()
	}()
	return <-done
}

// NetworkNamespaceOf returns the inode that identifies a process's network namespace.
func NetworkNamespaceOf(pid int) (uint64, error) {
	var status unix.Stat_t
	err := unix.Stat(fmt.Sprintf("/proc/%d/ns/net", pid), &status)
	return status.Ino, err
}

// OpenNetworkNamespace opens a process's network namespace, which must be the one with that inode.
func OpenNetworkNamespace(pid int, inode uint64) (*os.File, error) {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return nil, err
	}
	var status unix.Stat_t
	if err := unix.Fstat(int(namespace.Fd()), &status); err != nil || status.Ino != inode {
		namespace.Close()
		return nil, fmt.Errorf("process %d is in another network namespace: %w", pid, os.ErrNotExist)
	}
	return namespace, nil
}
