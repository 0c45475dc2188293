package vmm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/plugins/hypervisor/internal/jail"
)

// identity tells a process from a later one that was given its pid.
type identity struct {
	Pid     int    `json:"pid"`
	Started string `json:"started"`
}

func identify(pid int) (identity, error) {
	boot, err := host.BootID()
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

func (id identity) isCurrent() bool {
	current, err := identify(id.Pid)
	return err == nil && current == id
}

// process is held by a pidfd, so a signal can never reach a stranger.
type process struct {
	pidfd syscall.RawConn
	// ended is cancelled with the manner of the process's end.
	ended context.Context
}

// attach returns nil if the process is gone. A child of this process keeps its pid until it is reaped.
func attach(id identity, isChild bool) *process {
	fd, err := unix.PidfdOpen(id.Pid, 0)
	if err != nil {
		return nil
	}
	_ = unix.SetNonblock(fd, true) // hands the wait to Go's poller
	file := os.NewFile(uintptr(fd), "pidfd")
	raw, err := file.SyscallConn()
	if err != nil || (!isChild && !id.isCurrent()) {
		file.Close()
		return nil
	}
	ended, end := context.WithCancelCause(context.Background())
	go func() {
		_ = raw.Read(jail.IsReadable)
		if file.Close(); isChild {
			end(reap(id.Pid))
		}
		end(errGone)
	}()
	return &process{pidfd: raw, ended: ended}
}

func reap(child int) error {
	var status unix.WaitStatus
	if pid, _ := unix.Wait4(child, &status, unix.WNOHANG, nil); pid != child {
		return errGone
	} else if status.Signaled() {
		return fmt.Errorf("the VMM was ended by %s", unix.SignalName(status.Signal()))
	}
	return fmt.Errorf("the VMM exited with status %d", status.ExitStatus())
}

var errGone = errors.New("the VMM's process is gone")

func (p *process) alive() bool { return p != nil && p.ended.Err() == nil }

func (p *process) signal(signal unix.Signal) {
	_ = p.pidfd.Control(func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), signal, nil, 0) })
}

func (p *process) kill(ctx context.Context) error {
	if !p.alive() {
		return nil
	}
	p.signal(unix.SIGKILL)
	select {
	case <-p.ended.Done():
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
