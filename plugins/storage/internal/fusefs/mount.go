// Package fusefs shows computed files to other processes, in one flat FUSE directory.
//
// The serving process never opens anything in the directory: it could wait for itself.
package fusefs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const (
	device = "/dev/fuse"
	// readAhead is small because a guest's page faults are scattered, and all that is read stays cached.
	readAhead = 32 << 10
	// maxBackground lets many guests fault at once.
	maxBackground = 256
)

// Mount is a mounted directory.
type Mount struct {
	// Served ends when the kernel has stopped using the mount.
	Served context.Context
	dir    string
	fs     *fileSystem
}

// New creates dir and mounts it. find returns the file of a name, or nil.
func New(dir string, find func(name string) File) (*Mount, error) {
	if err := Detach(dir); err != nil {
		return nil, err
	}
	// fusermount3 would give its reason only on stderr.
	if err := unix.Access(device, unix.R_OK|unix.W_OK); err != nil {
		return nil, fmt.Errorf("%s: %w", device, err)
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	fs := newFileSystem(find)
	server, err := fuse.NewServer(fs, dir, &fuse.MountOptions{
		Name: "forkd", FsName: "forkd",
		DirectMountStrict: os.Geteuid() == 0,
		// For VMMs under uids of their own, whose jails hold single files. The directory above keeps all others out.
		AllowOther:               os.Geteuid() == 0,
		MaxReadAhead:             readAhead,
		MaxBackground:            maxBackground,
		ExplicitDataCacheControl: true,
		DisableReadDirPlus:       true,
		DisableSplice:            true,
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("mounting %s: %w", dir, err), Detach(dir))
	}
	served, end := context.WithCancel(context.Background())
	go func() {
		server.Serve()
		end()
	}()
	return &Mount{Served: served, dir: dir, fs: fs}, nil
}

// Path is where other processes open a file.
func (m *Mount) Path(name string) string { return filepath.Join(m.dir, name) }

// Forget drops a name that find no longer knows, and its cached pages once nobody has it open.
// It waits for look-ups in flight, so the caller must hold no lock that find takes.
func (m *Mount) Forget(name string) {
	if m.fs.unlink(name) {
		m.fs.server.EntryNotify(fuse.FUSE_ROOT_ID, name)
	}
}

// Detach removes dir with whatever is mounted on it, served or not.
func Detach(dir string) error {
	for {
		switch err := unix.Rmdir(dir); {
		case err == nil, errors.Is(err, unix.ENOENT):
			return nil
		case !errors.Is(err, unix.EBUSY):
			return fmt.Errorf("removing %s: %w", dir, err)
		}
		if err := unmount(dir); err != nil {
			return fmt.Errorf("unmounting %s: %w", dir, err)
		}
	}
}

func unmount(dir string) error {
	err := unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW)
	if !errors.Is(err, unix.EPERM) {
		return err
	}
	program, err := exec.LookPath("fusermount3")
	if err != nil {
		program = "fusermount"
	}
	if output, err := exec.Command(program, "-u", "-z", "--", dir).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, bytes.TrimSpace(output))
	}
	return nil
}
