// Package tree is the guest's part of a diff and a merge: it describes a directory, and changes it all at once.
// The host decides what differs. An error wraps the syscall.Errno that says what kind it is.
package tree

import (
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/forkd/forkd/core/guest/agent/files"
	"github.com/forkd/forkd/core/guest/wire"
)

// Disk is the guest's root file system.
type Disk struct {
	// Written is the upper half of its overlay. Without it every directory is opened.
	Written string
	// Staging is where a merge's files wait. By default it is the top of their file system.
	Staging string
}

// Handles reports whether Do carries out the operation.
func Handles(op *wire.FileOp) bool {
	return op.GetAction() >= wire.FileAction_FILE_ACTION_SURVEY && op.GetAction() <= wire.FileAction_FILE_ACTION_APPLY
}

// Do carries out an operation on a directory, which need not exist.
func (d Disk) Do(ctx context.Context, directory string, op *wire.FileOp, input io.Reader, output io.Writer) error {
	root, err := resolve(directory)
	if err != nil {
		return err
	}
	switch op.GetAction() {
	case wire.FileAction_FILE_ACTION_SURVEY:
		return d.survey(ctx, root, op, output)
	case wire.FileAction_FILE_ACTION_APPLY:
		return d.apply(root, op.GetEdits(), input)
	}
	for _, name := range op.GetNames() {
		var entry *wire.TreeEntry
		if full := path.Join(root, string(name)); op.GetAction() != wire.FileAction_FILE_ACTION_INSPECT {
			_, err = copyFile(output, full)
		} else if entry, err = examine(full); entry != nil {
			err = send(output, string(name), entry)
		}
		if err = errors.Join(err, ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}

// resolve follows the links in as much of a path as exists.
func resolve(name string) (string, error) {
	resolved, err := filepath.EvalSymlinks(name)
	if !errors.Is(err, fs.ErrNotExist) {
		return resolved, err
	}
	resolved, err = resolve(path.Dir(name))
	return path.Join(resolved, path.Base(name)), err
}

// open refuses a link anywhere in the path.
func open(name string, flags uint64) (*os.File, error) {
	fd, err := unix.Openat2(unix.AT_FDCWD, name, &unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

func isAbsent(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)
}

func kindOf(entry *wire.TreeEntry) uint32 { return entry.GetMode() & unix.S_IFMT }

// describeAt gives nil for a name that does not exist. It asks no volume's server.
func describeAt(dir *os.File, base string) (*wire.TreeEntry, error) {
	var status unix.Statx_t
	err := unix.Statx(int(dir.Fd()), base, unix.AT_SYMLINK_NOFOLLOW|unix.AT_STATX_DONT_SYNC, unix.STATX_BASIC_STATS, &status)
	nanos := func(at unix.StatxTimestamp) int64 { return at.Sec*1e9 + int64(at.Nsec) }
	entry := &wire.TreeEntry{
		Mode: uint32(status.Mode), Size: int64(status.Size), Uid: status.Uid, Gid: status.Gid,
		Inode: status.Ino, ChangedUnixNanos: nanos(status.Ctime), ModifiedUnixNanos: nanos(status.Mtime),
	}
	switch kind := kindOf(entry); {
	case err != nil:
	case status.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0, kind != unix.S_IFREG && kind != unix.S_IFDIR && kind != unix.S_IFLNK:
		entry.Passed = wire.Passed_PASSED_FOREIGN
	case kind == unix.S_IFLNK:
		target, size := make([]byte, unix.PathMax), 0
		size, err = unix.Readlinkat(int(dir.Fd()), base, target)
		entry.Target = target[:max(size, 0)]
	}
	if isAbsent(err) {
		return nil, nil
	} else if err != nil {
		return nil, &fs.PathError{Op: "stat", Path: path.Join(dir.Name(), base), Err: err}
	}
	return entry, nil
}

// describe treats what lies beyond a link as absent.
func describe(name string) (*wire.TreeEntry, error) {
	dir, err := open(path.Dir(name), unix.O_PATH|unix.O_DIRECTORY)
	if isAbsent(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer dir.Close()
	return describeAt(dir, path.Base(name))
}

func send(output io.Writer, name string, entry *wire.TreeEntry) error {
	entry.Name = []byte(name)
	_, err := protodelim.MarshalTo(output, entry)
	return err
}

// examine is describe with a file's digest, or a directory's count of children.
func examine(name string) (*wire.TreeEntry, error) {
	entry, err := describe(name)
	switch kindOf(entry) {
	case unix.S_IFREG:
		hash := sha256.New()
		entry.Size, err = copyFile(hash, name)
		entry.Digest = hash.Sum(nil)
	case unix.S_IFDIR:
		var names []os.DirEntry
		names, err = os.ReadDir(name)
		entry.Children = uint32(len(names))
	}
	if isAbsent(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return entry, nil
}

// copyFile stops at the size that the file had at first, so that one which grows has an end.
func copyFile(output io.Writer, name string) (int64, error) {
	file, err := open(name, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return 0, err
	} else if !info.Mode().IsRegular() {
		return 0, errChanged(name)
	}
	return io.Copy(output, io.LimitReader(file, info.Size()))
}

func errChanged(name string) error {
	return files.Refuse(unix.EBUSY, "%s changed meanwhile, so nothing was done", name)
}
