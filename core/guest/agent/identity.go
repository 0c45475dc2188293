package agent

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// The files that name the machine live on a tmpfs, with links from /etc.
// Rewriting them on the disk would cost every child a journal transaction.
const (
	identityDir  = "/run/forkd"
	bootHostname = "forkd"
)

func createIdentityFiles() error {
	errs := []error{os.MkdirAll(identityDir, 0o755), os.MkdirAll("/etc", 0o755), unix.Sethostname([]byte(bootHostname))}
	for name, content := range map[string]string{
		"hostname":    bootHostname + "\n",
		"machine-id":  strings.Repeat("0", 32) + "\n",
		"hosts":       "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n" + hostsEntry(bootHostname),
		"resolv.conf": "nameserver " + gateway + "\n",
	} {
		path, link := filepath.Join(identityDir, name), filepath.Join("/etc", name)
		_ = os.Remove(link)
		errs = append(errs, os.WriteFile(path, []byte(content), 0o644), os.Symlink(path, link))
	}
	return errors.Join(errs...)
}

func hostsEntry(hostname string) string { return "127.0.1.1\t" + hostname + "\n" }

// identity renews what a child inherits and must not share. Its descriptors
// are opened once, in the parent.
type identity struct {
	random, hostnameFile, machineIDFile, hostsFile int

	mu       sync.Mutex
	hostname string
	online   bool
}

func openIdentity() (*identity, error) {
	var errs []error
	open := func(path string) int {
		fd, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o644)
		errs = append(errs, err)
		return fd
	}
	hostname, err := os.Hostname()
	errs = append(errs, err, os.MkdirAll(identityDir, 0o755))
	id := &identity{
		random:        open("/dev/urandom"),
		hostnameFile:  open(identityDir + "/hostname"),
		machineIDFile: open(identityDir + "/machine-id"),
		hostsFile:     open(identityDir + "/hosts"),
		hostname:      hostname,
	}
	return id, errors.Join(errs...)
}

func (id *identity) renew(request *wire.Renew) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if err := setClock(request.GetUnixNanos()); err != nil {
		return err
	}
	if err := id.reseedKernel(request.GetEntropy()); err != nil {
		return fmt.Errorf("reseeding the kernel: %w", err)
	}
	if err := id.rename(request.GetHostname(), request.GetMachineId()); err != nil {
		return fmt.Errorf("naming the machine: %w", err)
	}
	if request.GetOnline() != id.online {
		if err := setDefaultRoute(request.GetOnline()); err != nil {
			return fmt.Errorf("setting the default route: %w", err)
		}
		id.online = request.GetOnline()
	}
	return nil
}

func setClock(unixNanos int64) error {
	now := unix.NsecToTimespec(unixNanos)
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
		return fmt.Errorf("setting the clock: %w", err)
	}
	return nil
}

// reseedKernel does not rely on VMGenID, which QEMU's microvm lacks and which acts a moment late.
func (id *identity) reseedKernel(entropy []byte) error {
	pool := struct {
		bits, size int32
		data       [32]byte
	}{}
	pool.size = int32(copy(pool.data[:], entropy))
	pool.bits = 8 * pool.size
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(id.random), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&pool))); errno != 0 {
		return errno
	}
	return unix.IoctlSetInt(id.random, unix.RNDRESEEDCRNG, 0)
}

func (id *identity) rename(hostname, machineID string) error {
	if hostname == "" {
		return nil
	}
	err := errors.Join(
		unix.Sethostname([]byte(hostname)),
		rewrite(id.hostnameFile, func([]byte) []byte { return []byte(hostname + "\n") }),
		rewrite(id.machineIDFile, func([]byte) []byte { return []byte(machineID + "\n") }),
		// The user's own entries stay.
		rewrite(id.hostsFile, func(hosts []byte) []byte {
			return bytes.Replace(hosts, []byte(hostsEntry(id.hostname)), []byte(hostsEntry(hostname)), 1)
		}),
	)
	id.hostname = hostname
	return err
}

func rewrite(fd int, change func(old []byte) []byte) error {
	size, err := unix.Seek(fd, 0, unix.SEEK_END)
	if err != nil {
		return err
	}
	old := make([]byte, size)
	if _, err := unix.Pread(fd, old, 0); err != nil {
		return err
	}
	content := change(old)
	if _, err := unix.Pwrite(fd, content, 0); err != nil || len(content) >= len(old) {
		return err
	}
	return unix.Ftruncate(fd, int64(len(content)))
}
