package volume

import (
	"errors"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// deadEnd is put before the target of a link that could lead up or out, and hidden
// from guests and callers. No program on the host can follow such a link, wherever it is moved.
const deadEnd = "/dev/null/"

func storedTarget(target string) string {
	if strings.HasPrefix(target, "/") || slices.Contains(strings.Split(target, "/"), "..") {
		return deadEnd + target
	}
	return target
}

// readLink takes its file as statAt does.
func readLink(dir *os.File, name string) (string, error) {
	target := make([]byte, unix.PathMax)
	size, err := unix.Readlinkat(int(dir.Fd()), name, target)
	return strings.TrimPrefix(string(target[:max(size, 0)]), deadEnd), err
}

// add counts the name that work makes.
func (t *tree) add(at place, work func() error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, err := statAt(at.dir, at.name); err == nil { // which needs no space
		return unix.EEXIST
	}
	if err := t.grow(entryCost); err != nil {
		return err
	}
	err := work()
	if err != nil {
		t.count(-entryCost)
	}
	return err
}

// addNew is add for a new file, which gets its mode whatever the daemon's umask.
// In a host directory it belongs to that directory's owner.
func (t *tree) addNew(at place, mode uint32, work func() error) error {
	return t.add(at, func() error {
		if err := work(); err != nil {
			return err
		}
		// The name exists now, whatever else fails.
		if file, err := at.open(unix.O_PATH); err == nil {
			defer file.Close()
			if t.isHost() {
				_ = unix.Fchownat(int(file.Fd()), "", int(t.top.Uid), int(t.top.Gid), unix.AT_EMPTY_PATH)
			}
			_ = setMode(file, mode)
		}
		return nil
	})
}

func (t *tree) mkdir(at place, mode uint32) error {
	return t.addNew(at, mode, func() error { return unix.Mkdirat(at.fd(), at.name, 0o700) })
}

func (t *tree) create(at place, mode uint32, access int) (file *os.File, err error) {
	err = t.addNew(at, mode, func() error {
		file, err = at.open(access | unix.O_CREAT | unix.O_EXCL)
		return err
	})
	return file, err
}

func (t *tree) symlink(at place, target string) error {
	return t.addNew(at, 0, func() error { return unix.Symlinkat(storedTarget(target), at.fd(), at.name) })
}

// link gives no further name to a device or a setuid program that a host directory may have.
func (t *tree) link(at place, file *os.File) error {
	attr, err := statAt(file, "")
	if err != nil {
		return err
	} else if attr.GetMode()&privileged != 0 || (!isKind(attr, unix.S_IFREG) && !isKind(attr, unix.S_IFLNK)) {
		return unix.EPERM
	}
	return t.add(at, func() error {
		return unix.Linkat(unix.AT_FDCWD, descriptorPath(file), at.fd(), at.name, unix.AT_SYMLINK_FOLLOW)
	})
}

// unlink takes 0 or AT_REMOVEDIR.
func (t *tree) unlink(at place, flags int) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	attr, err := statAt(at.dir, at.name)
	if err == nil {
		err = unix.Unlinkat(at.fd(), at.name, flags)
	}
	if err == nil {
		t.unnamed(attr)
	}
	return err
}

func (t *tree) rename(from, to place, flags uint32) error {
	if flags&^(unix.RENAME_NOREPLACE|unix.RENAME_EXCHANGE) != 0 { // RENAME_WHITEOUT makes a device
		return unix.EINVAL
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	moved, err := statAt(from.dir, from.name)
	if err != nil {
		return err
	}
	replaced, _ := statAt(to.dir, to.name)
	if err := unix.Renameat2(from.fd(), from.name, to.fd(), to.name, uint(flags)); err != nil {
		return err
	}
	if replaced != nil && flags == 0 && replaced.GetInode() != moved.GetInode() {
		t.unnamed(replaced)
	}
	return nil
}

// resize counts a change that takes a file from its size to the one that newSize names.
func (t *tree) resize(file *os.File, newSize func(old int64) int64, change func(old int64) error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	attr, err := statAt(file, "")
	if err != nil {
		return err
	}
	old := int64(attr.GetSize())
	size := newSize(old)
	if size < 0 {
		return unix.EFBIG
	} else if attr.GetLinks() == 0 && t.open[attr.GetInode()] == 0 { // it was written off
		return change(old)
	}
	if err := t.grow(cost(size) - cost(old)); err != nil {
		return err
	}
	if err = change(old); err != nil {
		if attr, statErr := statAt(file, ""); statErr == nil {
			t.count(contentCost(attr) - cost(size))
		}
	}
	return err
}

func (t *tree) truncate(found *os.File, size int64) error {
	file, err := reopen(found, unix.S_IFREG, unix.O_WRONLY)
	if err != nil {
		return err
	}
	defer file.Close()
	return t.resize(file, func(int64) int64 { return size }, func(int64) error { return file.Truncate(size) })
}

func (t *tree) writeAt(file *os.File, data []byte, offset int64) error {
	end := offset + int64(len(data))
	if offset < 0 || end < 0 {
		return unix.EFBIG
	}
	return t.resize(file, func(old int64) int64 { return max(old, end) }, func(int64) error {
		_, err := file.WriteAt(data, offset)
		return err
	})
}

// appendTo writes all of data or none. around is given the file's size, and the write to make.
func (t *tree) appendTo(file *os.File, data []byte, around func(size int64, write func() error) error) error {
	return t.resize(file, func(old int64) int64 { return old + int64(len(data)) }, func(old int64) error {
		return around(old, func() error {
			// By the kernel's own append, since programs on the host may share a host directory.
			written, err := unix.Pwritev2(int(file.Fd()), [][]byte{data}, old, unix.RWF_APPEND)
			if err == nil && written < len(data) {
				return errors.Join(unix.ENOSPC, file.Truncate(old))
			}
			return err
		})
	})
}
