package agent

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// furnish does what udev, a service manager or a container runtime would have done.
func furnish() error {
	var errs []error
	for link, target := range map[string]string{
		"/dev/fd":     "/proc/self/fd",
		"/dev/stdin":  "/proc/self/fd/0",
		"/dev/stdout": "/proc/self/fd/1",
		"/dev/stderr": "/proc/self/fd/2",
	} {
		errs = append(errs, os.Symlink(target, link))
	}
	errs = append(errs, os.MkdirAll("/etc", 0o755))
	// An image may have its own.
	_ = errors.Join(os.Symlink("/dev/shm", "/run/shm"), os.Symlink("/proc/mounts", "/etc/mtab"))
	for _, dir := range []string{"/tmp", "/run/lock"} {
		if os.Mkdir(dir, 0o777) == nil {
			errs = append(errs, unix.Chmod(dir, 0o1777))
		}
	}
	// The host schedules and throttles the disks already.
	queues, _ := filepath.Glob("/sys/block/vd*/queue")
	for _, queue := range queues {
		_ = errors.Join(writeSetting(queue, "scheduler", "none"), writeSetting(queue, "wbt_lat_usec", 0))
	}
	_ = os.Chmod("/dev/fuse", 0o666) // absent under a kernel without FUSE
	return errors.Join(append(errs,
		// As in a container, any user may listen on any port, and ping.
		writeSetting("/proc/sys/net/ipv4", "ip_unprivileged_port_start", 0),
		writeSetting("/proc/sys/net/ipv4", "ping_group_range", "0 2147483647"),
		syscall.Setgroups(rootGroups),
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 65536, Max: 1 << 20}),
	)...)
}
