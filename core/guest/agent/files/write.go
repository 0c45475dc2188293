package files

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	fileMode = 0o644
	// spoolDir holds an upload that cannot wait beside its target.
	spoolDir = "/tmp"
	// agentDir has files that the agent keeps open, such as the target of /etc/hosts.
	agentDir = wire.AgentDir
)

// Write makes or replaces a file, through links, and changes nothing until all of content has come.
// An old file keeps its owner, and its mode unless one is given.
func Write(name string, mode *uint32, content io.Reader) error {
	target, err := resolver{root: "/", create: true}.followFile(name)
	if err != nil {
		return failed(name, err)
	}
	var old *syscall.Stat_t
	if info, err := os.Stat(target); err == nil {
		if err := requireRegular(name, info); err != nil {
			return err
		}
		// Replacing asks only for the directory's permission.
		if err := access(target, unix.W_OK); err != nil {
			return failed(name, err)
		}
		old = info.Sys().(*syscall.Stat_t)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return failed(name, err)
	}
	err = replace(target, old, mode, content)
	if errors.Is(err, errIrreplaceable) {
		err = overwrite(target, mode, content)
	}
	return failed(name, err)
}

// errIrreplaceable means that a new file could not stand for the old one. No content has been read.
var errIrreplaceable = errors.New("the file must be written in place")

func replace(target string, old *syscall.Stat_t, mode *uint32, content io.Reader) error {
	dir, err := openDir(path.Dir(target))
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	if old != nil && (old.Nlink > 1 || path.Dir(target) == agentDir || isMountPoint(target)) {
		return errIrreplaceable
	}
	file, err := newDraft(dir, target)
	if err != nil && old != nil && !errors.Is(err, unix.ENOSPC) {
		return errIrreplaceable
	} else if err != nil {
		return err
	}
	defer file.close()
	bits := uint32(fileMode)
	if old != nil {
		if bits = old.Mode & 0o777; file.Chown(int(old.Uid), int(old.Gid)) != nil {
			return errIrreplaceable
		}
	}
	if mode != nil {
		bits = *mode
	}
	if _, err := pour(file, content); err != nil {
		return err
	}
	if err := unix.Fchmod(int(file.Fd()), bits); err != nil {
		return err
	}
	return file.publish(path.Base(target))
}

func isMountPoint(name string) bool {
	var status unix.Statx_t
	return unix.Statx(unix.AT_FDCWD, name, 0, 0, &status) == nil && status.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

// overwrite keeps the file itself. The content is spooled first, so a transfer that breaks off does no harm.
func overwrite(target string, mode *uint32, content io.Reader) error {
	spool, err := os.OpenFile(spoolDir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if errors.Is(err, unix.EOPNOTSUPP) {
		if spool, err = os.CreateTemp(spoolDir, newPrefix); err == nil {
			_ = os.Remove(spool.Name())
		}
	}
	if err != nil {
		return err
	}
	defer spool.Close()
	size, err := pour(spool, content)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(target, os.O_WRONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, size); errors.Is(err, unix.ENOSPC) {
		return err
	}
	if mode != nil {
		if err := unix.Fchmod(int(file.Fd()), *mode); err != nil {
			return err
		}
	}
	if _, err := pour(file, io.NewSectionReader(spool, 0, size)); err != nil {
		return err
	}
	if info, err := file.Stat(); err != nil || info.Size() <= size {
		return err
	}
	return file.Truncate(size)
}
