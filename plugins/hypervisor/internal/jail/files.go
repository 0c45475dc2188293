package jail

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/host"
)

// Access is what a program may do with a file: the flags of its mount.
type Access uintptr

const (
	// Own is for a file that is this jail's alone, to read and write.
	Own Access = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	// Shared is for one that other jails read too.
	Shared   Access = Own | unix.MS_RDONLY
	runnable Access = Shared &^ unix.MS_NOEXEC

	// closingTime is how long a program may take to close a file that is withdrawn.
	closingTime = 2 * time.Second
)

// File is one of the host's, at a path in a jail: in a Cell's Dir, or one of the Slots.
type File struct {
	Source, Target string
	Access         Access
}

// permit opens a file to the jail by its group. Root stays the owner, so the program cannot change its mode.
func (f File) permit(user User) error {
	var status unix.Stat_t
	if err := unix.Stat(f.Source, &status); err != nil {
		return err
	}
	group, mode := user.UID, uint32(0o660)
	switch {
	case f.Access == runnable || status.Mode&unix.S_IFMT == unix.S_IFDIR:
		return nil
	case status.Mode&0o006 == 0o006, f.Access == Shared && status.Mode&0o004 != 0:
		return nil
	case f.Access == Shared:
		group, mode = user.GID, status.Mode&0o700|0o040
	}
	if status.Gid == group && status.Mode&0o777 == mode {
		return nil
	}
	err := unix.Chown(f.Source, -1, int(group))
	if err == nil {
		return unix.Chmod(f.Source, mode)
	}
	var system unix.Statfs_t
	if unix.Statfs(f.Source, &system) == nil && system.Type == unix.FUSE_SUPER_MAGIC {
		return nil // its server decides
	}
	return err
}

// mountBundle is files as mounts that are attached nowhere yet, which can be carried into another namespace.
type mountBundle struct {
	files  []File
	mounts []int
}

func pack(user User, files []File) (*mountBundle, error) {
	p := &mountBundle{files: files}
	for _, file := range files {
		var mount int
		err := file.permit(user)
		if err == nil {
			mount, err = unix.OpenTree(unix.AT_FDCWD, file.Source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		}
		if err != nil {
			p.close()
			return nil, fmt.Errorf("putting %s in a jail: %w", file.Source, err)
		}
		p.mounts = append(p.mounts, mount)
	}
	return p, nil
}

func (p *mountBundle) close() {
	for _, mount := range p.mounts {
		unix.Close(mount)
	}
}

// unpack is for a thread in the jail's namespace.
func (p *mountBundle) unpack() error {
	for i, file := range p.files {
		target := root + file.Target
		_ = unix.Mknod(target, unix.S_IFREG, 0) // one in a Cell's Dir; the template has the others
		err := unix.MoveMount(p.mounts[i], "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)
		if err == nil { // or what is mounted beneath it would show on the host
			err = unix.Mount("", target, "", unix.MS_PRIVATE, "")
		}
		if err != nil {
			return fmt.Errorf("mounting %s in a jail: %w", file.Source, err)
		}
		if err := restrict(target, file.Access); err != nil {
			return err
		}
	}
	return nil
}

func restrict(mount string, access Access) error {
	if err := unix.Mount("", mount, "", unix.MS_REMOUNT|unix.MS_BIND|uintptr(access), ""); err != nil {
		return fmt.Errorf("restricting %s: %w", mount, err)
	}
	return nil
}

// Add puts files in the jail of a program that runs, in place of any at their targets.
func Add(namespace *os.File, user User, files []File) error {
	p, err := pack(user, files)
	if err != nil {
		return err
	}
	defer p.close()
	return host.OnSpareThread(func() error {
		if err := enter(namespace); err != nil {
			return err
		}
		for _, file := range files {
			_ = unix.Unmount(root+file.Target, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
		}
		return p.unpack()
	})
}

// Withdraw takes files out of a jail, if they are in it. It fails if the program has
// kept a descriptor or a mapping of one, so after it the program cannot change them.
func Withdraw(namespace *os.File, targets ...string) error {
	return host.OnSpareThread(func() error {
		if err := enter(namespace); err != nil {
			return err
		}
		for _, target := range targets {
			err := unix.Unmount(root+target, unix.UMOUNT_NOFOLLOW)
			for began := time.Now(); errors.Is(err, unix.EBUSY) && time.Since(began) < closingTime; err = unix.Unmount(root+target, unix.UMOUNT_NOFOLLOW) {
				time.Sleep(time.Millisecond)
			}
			if err != nil && !errors.Is(err, unix.EINVAL) {
				return fmt.Errorf("the VMM does not let go of %s: %w", target, err)
			}
		}
		return nil
	})
}
