package volume

import (
	"cmp"
	"errors"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	fileMode, dirMode = 0o644, 0o755
	privileged        = unix.S_ISUID | unix.S_ISGID
	// settleTime is longer than the tick of any file system's clock.
	settleTime = 2 * time.Second
)

// tree is a directory that is open. Its root finds a path, and each change then acts on
// one checked name in an open directory, or on a descriptor. So no link is followed outside the root.
type tree struct {
	*directory
	root *os.Root
	// top is the root itself.
	top unix.Stat_t
}

func (f *directory) openTree() (*tree, error) {
	root, err := os.OpenRoot(f.dir)
	if err != nil {
		return nil, err
	}
	t := &tree{directory: f, root: root}
	if err := unix.Stat(f.dir, &t.top); err != nil {
		return nil, errors.Join(err, root.Close())
	}
	return t, nil
}

// place is a name in an open directory.
type place struct {
	dir  *os.File
	name string
}

func (p place) fd() int { return int(p.dir.Fd()) }

func checkName(name string) error {
	if name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") {
		return unix.EINVAL
	}
	return nil
}

// find gives a descriptor that cannot read or write, so it is harmless whatever the file is.
// Of a symbolic link it gives the link. The root's path is empty.
func (t *tree) find(path string) (*os.File, error) {
	if len(path) >= unix.PathMax {
		return nil, unix.ENAMETOOLONG
	}
	for name := range strings.SplitSeq(path, "/") {
		if err := checkName(name); err != nil && path != "" {
			return nil, err
		}
	}
	return t.root.OpenFile(cmp.Or(path, "."), unix.O_PATH, 0)
}

func (p place) open(flags int) (*os.File, error) {
	fd, err := unix.Openat(p.fd(), p.name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), p.name), nil
}

// descriptorPath leads to the file itself, for the calls that take no descriptor.
func descriptorPath(file *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(file.Fd())) }

// reopen opens a file that was found, if it is of the kind.
func reopen(found *os.File, kind uint32, flags int) (*os.File, error) {
	attr, err := statAt(found, "")
	switch {
	case err != nil:
		return nil, err
	case isKind(attr, kind):
	case kind == unix.S_IFDIR:
		return nil, unix.ENOTDIR
	case isKind(attr, unix.S_IFDIR):
		return nil, unix.EISDIR
	default:
		return nil, unix.EINVAL
	}
	// Linux lets root write to a setuid program, and leaves it one.
	if flags&unix.O_ACCMODE != unix.O_RDONLY && attr.GetMode()&privileged != 0 {
		if err := setMode(found, attr.GetMode()); err != nil {
			return nil, err
		}
	}
	fd, err := unix.Open(descriptorPath(found), flags|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), found.Name()), nil
}

func isKind(attr *wire.VolumeAttr, kind uint32) bool { return attr.GetMode()&unix.S_IFMT == kind }

// statAt follows no link. With an empty name it describes dir itself, which may then be any file.
func statAt(dir *os.File, name string) (*wire.VolumeAttr, error) {
	var s unix.Statx_t
	if err := unix.Statx(int(dir.Fd()), name, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &s); err != nil {
		return nil, err
	}
	nanos := func(at unix.StatxTimestamp) int64 { return at.Sec*int64(time.Second) + int64(at.Nsec) }
	return &wire.VolumeAttr{
		Inode: s.Ino, Born: nanos(s.Btime), Mode: uint32(s.Mode), Links: s.Nlink, Size: s.Size, Blocks: s.Blocks,
		Accessed: nanos(s.Atime), Modified: nanos(s.Mtime), Changed: nanos(s.Ctime),
		Settled: time.Since(time.Unix(0, nanos(s.Ctime))) > settleTime,
	}, nil
}

// setMode sets no bit but the nine of permission. A daemon that is not root keeps its own access.
func setMode(file *os.File, mode uint32) error {
	attr, err := statAt(file, "")
	if err != nil {
		return err
	}
	own := uint32(0o600)
	if isKind(attr, unix.S_IFDIR) {
		own = 0o700
	} else if !isKind(attr, unix.S_IFREG) {
		return unix.EOPNOTSUPP
	}
	if os.Geteuid() != 0 {
		mode |= own
	}
	return unix.Chmod(descriptorPath(file), mode&0o777)
}

// setTimes takes nanoseconds, or nil to leave a time alone.
func setTimes(file *os.File, accessed, modified *int64) error {
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Nsec: unix.UTIME_OMIT}}
	for i, at := range []*int64{accessed, modified} {
		if at != nil {
			times[i] = unix.NsecToTimespec(*at)
		}
	}
	return unix.UtimesNanoAt(int(file.Fd()), "", times, unix.AT_EMPTY_PATH)
}
