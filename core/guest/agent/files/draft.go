package files

import (
	"errors"
	"math/rand/v2"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// A watch hides these names, and tells by them what the rename that follows means.
const (
	draftPrefix       = ".forkd-draft-"
	newPrefix         = draftPrefix + "new-"
	replacementPrefix = draftPrefix + "over-"
)

func draftName(prefix string) string { return prefix + strconv.FormatUint(rand.Uint64(), 36) }

// draft is a file that gets its name only when it is whole.
type draft struct {
	*os.File
	dir int
	// name is empty while the file has none, so that not even a crash leaves it behind.
	name string
}

// newDraft starts a file in the directory dir, which must stay open. Errors call it label.
func newDraft(dir int, label string) (*draft, error) {
	const flags = unix.O_RDWR | unix.O_CLOEXEC
	d := &draft{dir: dir}
	fd, err := unix.Openat(dir, ".", flags|unix.O_TMPFILE, 0o600)
	if errors.Is(err, unix.EOPNOTSUPP) {
		d.name = draftName(newPrefix)
		fd, err = unix.Openat(dir, d.name, flags|unix.O_CREAT|unix.O_EXCL, 0o600)
	}
	if err != nil {
		return nil, err
	}
	d.File = os.NewFile(uintptr(fd), label)
	return d, nil
}

// publish names the file, in place of any but a directory.
func (d *draft) publish(name string) error {
	if d.name == "" {
		link := func(name string) error {
			return unix.Linkat(unix.AT_FDCWD, descriptorPath(int(d.Fd())), d.dir, name, unix.AT_SYMLINK_FOLLOW)
		}
		if err := link(name); !errors.Is(err, unix.EEXIST) {
			return err
		}
		d.name = draftName(replacementPrefix)
		if err := link(d.name); err != nil {
			return err
		}
	}
	err := unix.Renameat(d.dir, d.name, d.dir, name)
	if err == nil {
		d.name = ""
	}
	return err
}

// close also removes a file that was not published.
func (d *draft) close() {
	if d.name != "" {
		_ = unix.Unlinkat(d.dir, d.name, 0)
	}
	d.Close()
}

var descriptorsDir = "/proc/self/fd/"

// WorkFromProc makes /proc the working directory, and reaches descriptors from there. A thread that has entered a container has no other way to them.
func WorkFromProc() error {
	descriptorsDir = "self/fd/"
	return os.Chdir("/proc")
}

func descriptorPath(fd int) string { return descriptorsDir + strconv.Itoa(fd) }

func openDir(name string) (int, error) {
	// Links are refused since callers have resolved them: one that is there now was put in meanwhile.
	return unix.Openat2(unix.AT_FDCWD, name, &unix.OpenHow{
		Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS,
	})
}
