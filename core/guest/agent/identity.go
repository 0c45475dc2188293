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

	"github.com/forkd/forkd/core/guest/agent/files"
	"github.com/forkd/forkd/core/guest/wire"
)

// The files that name the machine live on a tmpfs, with links from /etc.
// Rewriting them on the disk would cost every child a journal transaction.
const (
	identityDir  = wire.AgentDir
	bootHostname = "forkd"
	// savedDir keeps the user's edits of these files for the next boot.
	savedDir = wire.DiskDir + "/etc"
)

var editableFiles = map[string]string{
	"hosts":       "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n" + hostsEntry(bootHostname),
	"resolv.conf": "nameserver " + gateway + "\n",
}

// createIdentityFiles is given the overlay's upper half. A file there is the user's, where the image's own is ignored, as in a container.
func createIdentityFiles(upper string) error {
	errs := []error{unix.Sethostname([]byte(bootHostname))}
	contents := map[string][]byte{"hostname": []byte(bootHostname + "\n"), "machine-id": []byte(strings.Repeat("0", 32) + "\n")}
	for name := range editableFiles {
		contents[name] = savedContent(name)
		if info, err := os.Lstat(upper + "/etc/" + name); err == nil && info.Mode().IsRegular() {
			contents[name], _ = os.ReadFile("/etc/" + name)
		}
	}
	for name, content := range contents {
		path, link := filepath.Join(identityDir, name), filepath.Join("/etc", name)
		_ = os.Remove(link)
		errs = append(errs, os.WriteFile(path, content, 0o644), os.Symlink(path, link))
	}
	return errors.Join(errs...)
}

func savedContent(name string) []byte {
	if saved, err := os.ReadFile(filepath.Join(savedDir, name)); err == nil {
		return saved
	}
	return []byte(editableFiles[name])
}

func hostsEntry(hostname string) string { return "127.0.1.1\t" + hostname + "\n" }

// withHostname leaves the user's own entries, and adds the machine's if that was removed.
func withHostname(hosts []byte, old, hostname string) []byte {
	if bytes.Contains(hosts, []byte(hostsEntry(hostname))) {
		return hosts
	} else if bytes.Contains(hosts, []byte(hostsEntry(old))) {
		return bytes.Replace(hosts, []byte(hostsEntry(old)), []byte(hostsEntry(hostname)), 1)
	} else if len(hosts) > 0 && !bytes.HasSuffix(hosts, []byte("\n")) {
		hosts = append(hosts, '\n')
	}
	return append(hosts, hostsEntry(hostname)...)
}

// identity renews what a child inherits and must not share. Its descriptors
// are opened once, in the parent.
type identity struct {
	random, hostnameFile, machineIDFile, hostsFile int

	mu       sync.Mutex
	hostname string
	online   bool
	// saved has the editable files as the next boot would find them.
	saved map[string][]byte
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
		saved:         map[string][]byte{},
	}
	for name := range editableFiles {
		id.saved[name] = savedContent(name)
	}
	return id, errors.Join(errs...)
}

func (id *identity) renew(request *wire.Renew, plain bool) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if err := setClock(request.GetUnixNanos()); err != nil {
		return err
	}
	if err := id.reseedKernel(request.GetEntropy()); err != nil {
		return fmt.Errorf("reseeding the kernel: %w", err)
	}
	if err := id.rename(request.GetHostname(), request.GetMachineId(), plain); err != nil {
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

func (id *identity) name() string {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.hostname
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

func (id *identity) rename(hostname, machineID string, plain bool) error {
	if hostname == "" {
		return nil
	}
	earlier := id.hostname
	renamed := func(hosts []byte) []byte { return withHostname(hosts, earlier, hostname) }
	err := errors.Join(
		unix.Sethostname([]byte(hostname)),
		rewrite(id.hostnameFile, func([]byte) []byte { return []byte(hostname + "\n") }),
		rewrite(id.machineIDFile, func(old []byte) []byte {
			if !plain {
				keepJournal(string(bytes.TrimSpace(old)), machineID)
			}
			return []byte(machineID + "\n")
		}),
		rewrite(id.hostsFile, renamed),
	)
	if id.hostname = hostname; plain {
		return err
	}
	// This opens only a file that has replaced the link, as sed -i does. The guest may have made it unwritable.
	if fd, err := unix.Open("/etc/hosts", unix.O_RDWR|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
		_ = rewrite(fd, renamed)
		unix.Close(fd)
	}
	return err
}

// saveEdits puts on the disk the editable files that have changed.
func (id *identity) saveEdits() (err error) {
	id.mu.Lock()
	defer id.mu.Unlock()
	for name, saved := range id.saved {
		content, absent := os.ReadFile(filepath.Join(identityDir, name))
		if name == "hosts" {
			content = withHostname(content, id.hostname, bootHostname)
		}
		if absent == nil && !bytes.Equal(content, saved) {
			if err = errors.Join(err, files.Write(filepath.Join(savedDir, name), nil, bytes.NewReader(content))); err == nil {
				id.saved[name] = content
			}
		}
	}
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
