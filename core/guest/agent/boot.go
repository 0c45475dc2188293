package agent

import (
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	newRoot    = "/mnt/root"
	imageDir   = "/mnt/image"
	privateDir = "/mnt/private"
	upperDir   = privateDir + "/upper"
	// besideDir becomes wire.DiskDir.
	besideDir = privateDir + "/beside"
	// deviceTimeout is how long a device may take to appear.
	deviceTimeout = 30 * time.Second
	noDevices     = unix.MS_NOSUID | unix.MS_NODEV
	noPrograms    = noDevices | unix.MS_NOEXEC
)

type mount struct {
	source, target, kind string
	flags                uintptr
	options              string
}

// boot turns the bare initramfs into an ordinary Linux on the image's root. It returns the overlay's upper half, open.
func boot() (upper int, err error) {
	kernel := []mount{
		{"devtmpfs", "/dev", "devtmpfs", unix.MS_NOSUID, "mode=0755"},
		{"proc", "/proc", "proc", noPrograms, ""},
		{"sysfs", "/sys", "sysfs", noPrograms, ""},
	}
	if err := mountAll(kernel...); err != nil {
		return 0, err
	}
	loadModules()
	if err := mountRoot(); err != nil {
		return 0, err
	}
	for _, m := range kernel {
		if err := mountAll(mount{source: m.target, target: newRoot + m.target, flags: unix.MS_MOVE}); err != nil {
			return 0, err
		}
	}
	scratch := "/run"
	if isEmptyImage() {
		// The root is that of a container, which expects to find in /run what it left there.
		scratch = identityDir
	}
	// These are out of reach afterwards.
	upper, upperErr := unix.Open(upperDir, unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	disk, diskErr := cloneMount(besideDir, 0)
	self, selfErr := cloneMount("/init", 0)
	if err := errors.Join(upperErr, diskErr); err != nil {
		return 0, err
	}
	// pivot_root does not work from an initramfs.
	if err := errors.Join(os.Chdir(newRoot), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), os.Chdir("/")); err != nil {
		return 0, fmt.Errorf("switching root: %w", err)
	}
	// The tmpfs sizes leave room for commands when they are full.
	err = mountAll(
		mount{"devpts", "/dev/pts", "devpts", unix.MS_NOSUID | unix.MS_NOEXEC, "gid=5,mode=0620,ptmxmode=0666"},
		mount{"tmpfs", "/dev/shm", "tmpfs", noDevices, "mode=1777,size=50%"},
		mount{"mqueue", "/dev/mqueue", "mqueue", noPrograms, ""},
		mount{"tmpfs", scratch, "tmpfs", noDevices, "mode=0755,size=10%"},
		mount{"cgroup2", cgroupRoot, "cgroup2", noPrograms, "favordynmods"},
	)
	if err := errors.Join(err, attachMount(disk, wire.DiskDir)); err != nil {
		return 0, err
	}
	if err := errors.Join(selfErr, installTools(self), offerModules()); err != nil {
		log.Printf("installing the forkd command, its module and modprobe: %v", err) // all else works without them
	}
	return upper, errors.Join(furnish(), createIdentityFiles(fmt.Sprint("/proc/self/fd/", upper)), createCgroups(), configureNetwork())
}

// cloneMount returns a bind mount that is attached nowhere yet.
func cloneMount(path string, flags uint) (int, error) {
	return unix.OpenTree(unix.AT_FDCWD, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|flags)
}

// attachMount takes over a cloned mount of a directory.
func attachMount(tree int, target string) error {
	defer unix.Close(tree)
	return errors.Join(os.MkdirAll(target, 0o755), unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH))
}

// isEmptyImage reports whether all of the guest's files are on its private disk.
func isEmptyImage() bool {
	entries, _ := os.ReadDir(imageDir)
	return !slices.ContainsFunc(entries, func(entry os.DirEntry) bool { return entry.Name() != "lost+found" })
}

func mountAll(mounts ...mount) error {
	for _, m := range mounts {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.kind, m.flags, m.options); err != nil {
			return fmt.Errorf("mounting %s on %s: %w", m.source, m.target, err)
		}
	}
	return nil
}

// loadModules goes on after a failure: a user's own kernel may have the drivers built in.
func loadModules() {
	paths, _ := filepath.Glob("/modules/*.ko")
	for _, path := range paths {
		module, err := os.ReadFile(path)
		if err == nil {
			err = unix.InitModule(module, "")
		}
		if err != nil {
			log.Printf("loading %s: %v", path, err)
		}
	}
	_ = os.RemoveAll("/modules") // they would occupy memory for ever
}

func mountRoot() error {
	image, err := awaitDevice("the image disk", func() string { return firstDisk("1") })
	if err != nil {
		return err
	}
	private, err := awaitDevice("the private disk", func() string { return firstDisk("0") })
	if err != nil {
		return err
	}
	err = mountAll(
		mount{image, imageDir, "ext4", unix.MS_RDONLY, ""},
		// This option and noinit_itable stop background work that every child would repeat.
		mount{private, privateDir, "ext4", unix.MS_NOATIME, "no_prefetch_block_bitmaps"},
	)
	if err != nil {
		return err
	}
	if err := growToFill(privateDir, private); err != nil {
		log.Printf("growing the private disk: %v", err) // it still has its old size
	}
	// Only now: under it, growing would write out every new inode table, a 64th of the new space.
	if err := mountAll(mount{private, privateDir, "", unix.MS_REMOUNT | unix.MS_NOATIME, "noinit_itable,no_prefetch_block_bitmaps"}); err != nil {
		return err
	}
	upper, work := upperDir, privateDir+"/work"
	if err := errors.Join(os.MkdirAll(upper, 0o755), os.MkdirAll(work, 0o755), os.MkdirAll(besideDir, 0o755)); err != nil {
		return err
	}
	// Without redirect_dir, renaming one of the image's directories fails with EXDEV.
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,redirect_dir=on", imageDir, upper, work)
	return mountAll(mount{"overlay", newRoot, "overlay", unix.MS_NOATIME, options})
}

// growToFill is for a disk that was made larger since it was last mounted. Otherwise it changes nothing.
func growToFill(mountPoint, device string) error {
	const ext4ResizeFS, blockSize = 0x40086610, 4096
	disk, err := os.Open(device)
	if err != nil {
		return err
	}
	defer disk.Close()
	size, err := disk.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	root, err := os.Open(mountPoint)
	if err != nil {
		return err
	}
	defer root.Close()
	blocks := size / blockSize
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, root.Fd(), ext4ResizeFS, uintptr(unsafe.Pointer(&blocks))); errno != 0 {
		return errno
	}
	return nil
}

// firstDisk tells disks apart by their read-only flag, since VMMs order them differently.
func firstDisk(readOnly string) string {
	flags, _ := filepath.Glob("/sys/block/vd*/ro")
	for _, flag := range flags {
		if value, err := os.ReadFile(flag); err == nil && strings.TrimSpace(string(value)) == readOnly {
			return "/dev/" + filepath.Base(filepath.Dir(flag))
		}
	}
	return ""
}

func awaitDevice(name string, find func() string) (string, error) {
	for began := time.Now(); time.Since(began) < deviceTimeout; time.Sleep(5 * time.Millisecond) {
		if path := find(); path != "" && unix.Access(path, unix.F_OK) == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s did not appear: does the kernel have the virtio drivers?", name)
}
