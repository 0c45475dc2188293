package jail

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// enter moves a spare thread into a mount namespace.
func enter(namespace *os.File) error {
	err := unshare(unix.CLONE_FS)
	if err == nil {
		err = setns(namespace, unix.CLONE_NEWNS)
	}
	if err != nil {
		return fmt.Errorf("entering a jail: %w", err)
	}
	return nil
}

// neededCapabilities make a jail, and reach and end the process of another user.
var neededCapabilities = []struct {
	bit  uint
	name string
}{
	{unix.CAP_SYS_ADMIN, "SYS_ADMIN"}, {unix.CAP_SYS_CHROOT, "SYS_CHROOT"}, {unix.CAP_MKNOD, "MKNOD"}, {unix.CAP_NET_ADMIN, "NET_ADMIN"},
	{unix.CAP_SETUID, "SETUID"}, {unix.CAP_SETGID, "SETGID"}, {unix.CAP_SETPCAP, "SETPCAP"}, {unix.CAP_CHOWN, "CHOWN"},
	{unix.CAP_DAC_OVERRIDE, "DAC_OVERRIDE"}, {unix.CAP_SYS_PTRACE, "SYS_PTRACE"}, {unix.CAP_KILL, "KILL"},
}

func checkCapabilities() error {
	if os.Geteuid() != 0 {
		return errors.New("only root can make one")
	}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return err
	}
	for _, needed := range neededCapabilities {
		if sets[0].Effective&(1<<needed.bit) == 0 {
			return fmt.Errorf("the daemon lacks CAP_%s", needed.name)
		}
	}
	return nil
}

// renounce leaves the thread its capabilities, and its children no way to any once they have changed their uid.
func renounce() error {
	for capability := uintptr(0); ; capability++ {
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); errors.Is(err, unix.EINVAL) {
			break
		} else if err != nil {
			return err
		}
	}
	return errors.Join(
		unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0),
		unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0),
	)
}

// limitThreads counts by uid, so it needs no cgroup. A thread whose real ids are
// the process's may lower its limits without CAP_SYS_RESOURCE, which containers often lack.
func limitThreads(pid int, user User) error {
	const unchanged = ^uintptr(0)
	defer unix.RawSyscall(unix.SYS_SETRESGID, uintptr(os.Getgid()), unchanged, unchanged) //nolint:errcheck // its effective id is still root's
	// Raw, since the library's calls change every thread.
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESGID, uintptr(user.GID), unchanged, unchanged); errno != 0 {
		return errno
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, uintptr(user.UID), unchanged, unchanged); errno != 0 {
		return errno
	}
	var limit unix.Rlimit
	err := unix.Prlimit(pid, unix.RLIMIT_NPROC, nil, &limit)
	if err == nil {
		most := min(limit.Cur, uint64(user.MaxThreads))
		err = unix.Prlimit(pid, unix.RLIMIT_NPROC, &unix.Rlimit{Cur: most, Max: most}, nil)
	}
	_, _, _ = unix.RawSyscall(unix.SYS_SETRESUID, 0, unchanged, unchanged)
	return err
}
