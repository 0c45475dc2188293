package agent

import (
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// systemd works only as PID 1. When asked, the agent becomes it, and leaves its own work to a second supervisor.
const (
	systemdArg    = "systemd"
	supervisorArg = "supervise"
	systemdSignal = unix.SIGUSR1
	// systemd builds its tree where it starts. There its units are limited, renewed and frozen as commands are.
	systemdGroup  = workloadDir + "/systemd"
	systemdSocket = "/run/systemd/private"
	runtimeUnits  = "/run/systemd/system"
)

// maskedUnits would undo what the agent has set up, or hide files.
var maskedUnits = []string{
	"console-getty.service", "getty.target", "tmp.mount", "systemd-remount-fs.service", "systemd-udevd.service", "systemd-udev-trigger.service",
	"systemd-udevd-control.socket", "systemd-udevd-kernel.socket", "systemd-networkd-wait-online.service", "systemd-firstboot.service",
}

func findSystemd() (string, error) {
	for _, program := range []string{"/usr/lib/systemd/systemd", "/lib/systemd/systemd"} {
		if unix.Access(program, unix.X_OK) == nil {
			return program, nil
		}
	}
	return "", errors.New("this image has no systemd: install its package")
}

// startSystemd is the command `forkd systemd`. It returns when the enabled units have started or failed.
func startSystemd() error {
	if _, err := findSystemd(); err != nil {
		return err
	}
	if name, _ := os.ReadFile("/proc/1/comm"); string(name) != "systemd\n" {
		if err := unix.Kill(1, systemdSignal); err != nil {
			return fmt.Errorf("only root can start systemd: %w", err)
		}
	}
	for began := time.Now(); time.Since(began) < 4*deviceTimeout; time.Sleep(100 * time.Millisecond) {
		if name, _ := os.ReadFile("/proc/1/comm"); string(name) != "systemd\n" || unix.Access(systemdSocket, unix.F_OK) != nil {
			continue
		}
		// Its status is an error where any unit has failed, which is for the user to judge.
		answer, _ := exec.Command("systemctl", "is-system-running", "--wait").Output()
		if state := strings.TrimSpace(string(answer)); state == "running" || state == "degraded" {
			fmt.Println(state)
			return nil
		}
	}
	return errors.New("systemd has not started: the guest's console may say why")
}

// yieldToSystemd waits for the request, and returns never.
func (s *supervisor) yieldToSystemd() {
	requests := make(chan os.Signal, 1)
	signal.Notify(requests, systemdSignal)
	for range requests {
		log.Printf("starting systemd: %v", s.becomeSystemd())
	}
}

func (s *supervisor) becomeSystemd() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	program, err := findSystemd()
	if err != nil {
		return err
	}
	if err := errors.Join(mountRun(), os.MkdirAll(runtimeUnits, 0o755), os.MkdirAll(systemdGroup, 0o755)); err != nil {
		return err
	}
	for _, unit := range maskedUnits {
		_ = os.Symlink(os.DevNull, runtimeUnits+"/"+unit) // the user's own stays
	}
	successor, err := s.startCopy(supervisorArg, strconv.Itoa(s.worker))
	if err != nil {
		return err
	}
	if err = writeSetting(systemdGroup, "cgroup.procs", 1); err == nil {
		// As a container's it leaves the clock, the devices and the kernel's settings alone.
		err = syscall.Exec(program, []string{program}, []string{"container=forkd"})
	}
	return errors.Join(err, unix.Kill(successor, unix.SIGKILL), writeSetting(cgroupRoot, "cgroup.procs", 1))
}

// mountRun gives an OCI image's /run its tmpfs. The one that systemd would mount would hide the agent's directory.
func mountRun() error {
	var system unix.Statfs_t
	if err := unix.Statfs("/run", &system); err != nil || system.Type == unix.TMPFS_MAGIC {
		return err
	}
	own, err := cloneMount(identityDir, unix.AT_RECURSIVE)
	if err != nil {
		return err
	}
	return errors.Join(mountAll(mount{"tmpfs", "/run", "tmpfs", noDevices, "mode=0755,size=10%"}), attachMount(own, identityDir))
}

// keepJournal lets journalctl, which looks under the machine's id, find what journald goes on writing under an earlier one.
func keepJournal(oldID, newID string) {
	if unix.Access(systemdGroup, unix.F_OK) != nil {
		return
	}
	for _, dir := range []string{"/run/log/journal/", "/var/log/journal/"} {
		if written, err := filepath.EvalSymlinks(dir + oldID); err == nil {
			_ = os.Symlink(filepath.Base(written), dir+newID) // it is there after a rollback
		}
	}
}

// takeOverSupervision waits for the worker that PID 1 had started, and then supervises as that did.
func takeOverSupervision(worker string) error {
	pid, err := strconv.Atoi(worker)
	if err != nil {
		return err
	}
	_ = protectFromOOMKiller()
	if fd, err := unix.PidfdOpen(pid, 0); err == nil {
		for !hasExited(fd, -1) {
			continue // a signal has come
		}
		unix.Close(fd)
	}
	return (&supervisor{upper: upperFD}).run()
}

// hasExited waits for the process of a pidfd for so many milliseconds, or with -1 without end.
func hasExited(pidfd, millis int) bool {
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, millis)
	return ready > 0
}
