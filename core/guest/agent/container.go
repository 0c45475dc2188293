package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// container is one that runs in the guest. The agent enters it by itself: `docker exec` starts
// three programs for each call, and cannot end what it has started. A nil one is the guest itself.
type container struct {
	// init is a pidfd of its first process.
	init  *os.File
	group cgroup
	// capabilities is its bounding set.
	capabilities    uint64
	noNewPrivileges bool

	env       []string
	user, dir string
}

func openContainer(pid int) (*container, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil, err
	}
	c := &container{init: os.NewFile(uintptr(fd), "pidfd"), group: cgroupOf(pid)}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	for line := range strings.Lines(string(status)) {
		switch name, value, _ := strings.Cut(strings.TrimSpace(line), ":\t"); name {
		case "CapBnd":
			c.capabilities, err = strconv.ParseUint(value, 16, 64)
		case "NoNewPrivs":
			c.noNewPrivileges = value == "1"
		}
	}
	return c, err
}

func (c *container) userOr(named string) string {
	if c == nil {
		return named
	}
	return cmp.Or(named, c.user)
}

func (c *container) dirOr(named string) string {
	if c == nil || path.IsAbs(named) {
		return named
	}
	return path.Join(c.dir, named)
}

// enter runs work on a thread that is in the container's namespaces, and that ends afterwards.
func (c *container) enter(work func() error) error {
	if c == nil {
		return work()
	}
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() { // the first thread cannot end, and /proc/self shows its namespaces
			defer runtime.UnlockOSThread()
			done <- c.enter(work)
		} else if err := c.join(); err != nil {
			done <- fmt.Errorf("entering the service's container: %w", err)
		} else {
			done <- work()
		}
	}()
	return <-done
}

// join keeps the thread's working directory, which files.WorkFromProc has chosen.
func (c *container) join() error {
	const namespaces = unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC | unix.CLONE_NEWPID | unix.CLONE_NEWCGROUP
	here, err := unix.Open(".", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(here)
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return errors.Join(unix.Setns(int(c.init.Fd()), namespaces), unix.Fchdir(here))
}

// confine leaves the programs that an entered thread starts no more capabilities than the container has.
func (c *container) confine() error {
	if c == nil {
		return nil
	}
	for capability := range uintptr(unix.CAP_LAST_CAP + 1) {
		if c.capabilities&(1<<capability) == 0 {
			if err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); err != nil && !errors.Is(err, unix.EINVAL) {
				return err
			}
		}
	}
	if c.noNewPrivileges {
		return unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
	}
	return nil
}
