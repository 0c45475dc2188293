// Package jail starts a program under a uid of its own, with no capabilities, under a seccomp
// filter, and in mount, network and IPC namespaces that hold only what it is given.
//
// A thread of this process prepares each jail and forks from there, so no helper program has to
// start. A jail is nothing but its namespaces: it ends with its process, and leaves nothing to remove.
package jail

import (
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
)

const (
	// root is below the root of the namespace, because the kernel refuses a user namespace,
	// and the capabilities that come with one, to a process that is chrooted.
	root = "/jail"
	// WorkDir is the program's working directory.
	WorkDir = "/vm"
)

var libraries = []string{"/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/nix/store", "/etc/ld.so.cache"}

// Contents are what every jail of one program holds, at their paths on the host. What the host lacks is left out.
type Contents struct {
	// Program comes with the host's libraries, unless it is static.
	Program string
	// Data are directories that it reads.
	Data    []string
	Devices []string
	// Slots are the paths at which single jails can be given a file. A Cell's own Dir needs none.
	Slots []string
}

// Prefix is the directory under which a program was installed, such as /usr.
func Prefix(program string) string { return filepath.Dir(filepath.Dir(resolved(program))) }

func resolved(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	return path
}

// Template is a mount namespace with a program's Contents. Each jail starts as
// a copy, whose cost does not depend on how many mounts the host has.
type Template struct {
	namespace *os.File
	program   string
	// mounted is the program as it was then.
	mounted os.FileInfo
}

// NewTemplate needs a directory to mount on, which does not change for anybody else.
func NewTemplate(scratch string, contents Contents) (*Template, error) {
	if err := checkCapabilities(); err != nil {
		return nil, err
	}
	t := &Template{program: resolved(contents.Program)}
	t.mounted, _ = os.Stat(t.program) // Start reports one that is missing
	shown := append(slices.Clone(contents.Data), t.program)
	if !isStatic(t.program) {
		shown = slices.Concat(shown, libraries, []string{filepath.Join(Prefix(t.program), "lib"), filepath.Join(Prefix(t.program), "lib64")})
	}
	shown = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(shown))), func(path string) bool { return !fsutil.Exists(resolved(path)) })
	err := host.OnSpareThread(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return fmt.Errorf("making a mount namespace: %w", err)
		}
		unix.Umask(0) // this thread's alone
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
			return fmt.Errorf("parting from the host's mounts: %w", err)
		}
		if t.namespace, err = os.Open("/proc/thread-self/ns/mnt"); err != nil {
			return err
		}
		if err := unix.Mount("jail", scratch, "tmpfs", unix.MS_NOSUID, "mode=0755,size=64k"); err != nil {
			return fmt.Errorf("mounting a tmpfs: %w", err)
		}
		if err := furnish(scratch+root, shown, contents.Slots, append(contents.Devices, os.DevNull, "/dev/urandom")); err != nil {
			return err
		}
		return pivot(scratch)
	})
	if err != nil {
		t.Close()
		return nil, err
	}
	return t, nil
}

// Close does not affect the jails that exist.
func (t *Template) Close() { t.namespace.Close() }

func isStatic(program string) bool {
	file, err := elf.Open(program)
	if err != nil {
		return false
	}
	defer file.Close()
	return !slices.ContainsFunc(file.Progs, func(segment *elf.Prog) bool { return segment.Type == elf.PT_INTERP })
}

// furnish makes every name before it mounts anything, so that none can land in a directory of the host's.
func furnish(dir string, shown, slots, devices []string) error {
	errs := []error{os.MkdirAll(dir+WorkDir, 0o755)}
	for _, path := range shown {
		if info, err := os.Stat(path); err == nil && info.IsDir() {
			errs = append(errs, os.MkdirAll(dir+path, 0o755))
		} else {
			slots = append(slots, path)
		}
	}
	for _, path := range slots {
		errs = append(errs, makeNode(dir+path, unix.S_IFREG, 0))
	}
	for _, path := range devices {
		var device unix.Stat_t
		if unix.Stat(path, &device) == nil {
			errs = append(errs, makeNode(dir+path, unix.S_IFCHR|0o666, device.Rdev))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	for _, path := range shown {
		if err := unix.Mount(path, dir+path, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("mounting %s: %w", path, err)
		}
		if err := restrict(dir+path, runnable); err != nil {
			return err
		}
	}
	return nil
}

func makeNode(path string, mode uint32, device uint64) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if err := unix.Mknod(path, mode, int(device)); err != nil {
		return fmt.Errorf("making %s: %w", path, err)
	}
	return nil
}

// pivot makes dir the read-only root, and drops every mount of the host's.
func pivot(dir string) error {
	err := unix.Chdir(dir)
	if err == nil {
		err = unix.PivotRoot(".", ".")
	}
	if err == nil {
		err = unix.Unmount(".", unix.MNT_DETACH)
	}
	if err == nil {
		err = unix.Mount("", "/", "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|unix.MS_NOSUID, "")
	}
	if err != nil {
		return fmt.Errorf("changing the root: %w", err)
	}
	return nil
}
