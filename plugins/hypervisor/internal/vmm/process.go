package vmm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// identity tells a process from a later one that was given its pid.
type identity struct {
	Pid     int    `json:"pid"`
	Started string `json:"started"`
}

var bootID = sync.OnceValues(func() ([]byte, error) { return os.ReadFile("/proc/sys/kernel/random/boot_id") })

func identify(pid int) (identity, error) {
	boot, err := bootID()
	if err != nil {
		return identity{}, err
	}
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return identity{}, err
	}
	// Counted from after the name, which may hold anything.
	const startTimeField = 19
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) <= startTimeField {
		return identity{}, fmt.Errorf("the status of process %d is cut short", pid)
	}
	return identity{Pid: pid, Started: strings.TrimSpace(string(boot)) + "/" + fields[startTimeField]}, nil
}

// process is held by a pidfd, so a signal can never reach a stranger.
type process struct {
	pidfd syscall.RawConn
	// ended is cancelled with the manner of the process's end.
	ended context.Context
}

// attach returns nil if the process is gone.
func attach(id identity) *process {
	fd, err := unix.PidfdOpen(id.Pid, 0)
	if err != nil {
		return nil
	}
	_ = unix.SetNonblock(fd, true) // hands the wait to Go's poller
	file := os.NewFile(uintptr(fd), "pidfd")
	raw, rawErr := file.SyscallConn()
	if current, err := identify(id.Pid); err != nil || rawErr != nil || current != id {
		file.Close()
		return nil
	}
	ended, end := context.WithCancelCause(context.Background())
	go func() {
		_ = raw.Read(hasEnded)
		file.Close()
		end(reap(id))
	}()
	return &process{pidfd: raw, ended: ended}
}

func hasEnded(pidfd uintptr) bool {
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return ready > 0
		}
	}
}

// reap knows the status only of this plugin's own children, not of adopted ones.
func reap(id identity) error {
	var status unix.WaitStatus
	if current, _ := identify(id.Pid); current == id {
		if pid, _ := unix.Wait4(id.Pid, &status, unix.WNOHANG, nil); pid == id.Pid {
			if status.Signaled() {
				return fmt.Errorf("the VMM was ended by %s", unix.SignalName(status.Signal()))
			}
			return fmt.Errorf("the VMM exited with status %d", status.ExitStatus())
		}
	}
	return errGone
}

var errGone = errors.New("the VMM's process is gone")

func (p *process) alive() bool { return p != nil && p.ended.Err() == nil }

func (p *process) kill(ctx context.Context) error {
	if !p.alive() {
		return nil
	}
	_ = p.pidfd.Control(func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) })
	select {
	case <-p.ended.Done():
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
