package jail

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// User is who a program runs as.
type User struct {
	// UID, and the group of that number, are this jail's alone. GID is the group of all jails.
	UID uint32 `json:"uid"`
	GID uint32 `json:"gid"`
	// MaxThreads bounds its threads and processes together, unless it is 0.
	MaxThreads uint32 `json:"max_threads,omitempty"`
}

// Cell is what is particular to one jail.
type Cell struct {
	User User
	// Dir, if set, is the host's directory that becomes WorkDir.
	Dir   string
	Files []File
	// Network is the namespace to run in. Without one it gets an empty one.
	Network *os.File
	// Tap names a device there that the program may open. It is made if need be.
	Tap string
	// InheritedTap names one that it gets as its last descriptor.
	InheritedTap string
	// InputForWriting answers every plain open for reading and writing with descriptor 0.
	InputForWriting bool
	// Trap may be nil.
	Trap *Trap
}

// Start runs the template's program in a new jail, with the descriptors and attributes of process.
func (t *Template) Start(cell Cell, args []string, process syscall.ProcAttr) (pid int, err error) {
	var mounts []File
	// After an upgrade the template's program would not match its libraries.
	if now, err := os.Stat(t.program); err != nil || !os.SameFile(now, t.mounted) {
		mounts = append(mounts, File{t.program, t.program, runnable})
	}
	if cell.Dir != "" {
		mounts = append(mounts, File{cell.Dir, WorkDir, Own})
	}
	files, err := pack(cell.User, append(mounts, cell.Files...))
	if err != nil {
		return 0, err
	}
	defer files.close()
	attr := *process.Sys
	attr.Chroot, attr.Credential = root, &syscall.Credential{Uid: cell.User.UID, Gid: cell.User.GID, Groups: []uint32{cell.User.UID}}
	process.Dir, process.Sys = WorkDir, &attr
	attr.Cloneflags |= unix.CLONE_NEWIPC
	err = onStarter(cell.InputForWriting, cell.Trap, func() (err error) {
		if err := enterNetwork(cell); err != nil {
			return err
		}
		closeTap, err := InheritTap(&process, cell.InheritedTap)
		if err != nil {
			return err
		}
		defer closeTap()
		if err := t.enterCopy(files); err != nil {
			return err
		}
		if pid, err = syscall.ForkExec(t.program, append([]string{t.program}, args...), &process); err != nil || cell.User.MaxThreads == 0 {
			return err
		}
		if err := limitThreads(pid, cell.User); err != nil {
			_ = unix.Kill(pid, unix.SIGKILL)
			_, _ = unix.Wait4(pid, nil, 0, nil)
			return fmt.Errorf("limiting its threads: %w", err)
		}
		return nil
	})
	return pid, err
}

func enterNetwork(cell Cell) (err error) {
	if cell.Network != nil {
		err = setns(cell.Network, unix.CLONE_NEWNET)
	} else {
		err = unshare(unix.CLONE_NEWNET)
	}
	if err != nil {
		return fmt.Errorf("the jail's network namespace: %w", err)
	}
	if cell.Tap != "" {
		return grantTap(cell.Tap, cell.User)
	}
	return nil
}

// enterCopy puts the calling thread in a new jail's mount namespace.
func (t *Template) enterCopy(files *mountBundle) error {
	if err := enter(t.namespace); err != nil {
		return err
	}
	if err := unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("making the jail's mount namespace: %w", err)
	}
	return files.unpack()
}

// InheritTap makes a tap of the calling thread's network namespace the process's last descriptor. Without a name it does nothing.
func InheritTap(process *syscall.ProcAttr, name string) (release func(), err error) {
	if name == "" {
		return func() {}, nil
	}
	tap, err := openTap(name)
	if err != nil {
		return nil, err
	}
	process.Files = append(process.Files, tap.Fd())
	return func() { tap.Close() }, nil
}

// openTap makes it if need be.
func openTap(name string) (*os.File, error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return nil, err
	}
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("opening /dev/net/tun: %w", err)
	}
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("attaching to the tap %s: %w", name, err)
	}
	return os.NewFile(uintptr(fd), name), nil
}

func grantTap(name string, user User) error {
	// A fork on another thread would copy the descriptor, and keep the tap busy until its exec.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	tap, err := openTap(name)
	if err != nil {
		return err
	}
	defer tap.Close()
	fd := int(tap.Fd())
	err = errors.Join(unix.IoctlSetInt(fd, unix.TUNSETOWNER, int(user.UID)), unix.IoctlSetInt(fd, unix.TUNSETGROUP, int(user.GID)), unix.IoctlSetInt(fd, unix.TUNSETPERSIST, 1))
	if err != nil {
		return fmt.Errorf("handing over the tap %s: %w", name, err)
	}
	return nil
}
