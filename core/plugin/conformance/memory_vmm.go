package conformance

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
)

// From linux/userfaultfd.h.
const (
	uffdNew           = 0xaa00
	uffdAPI           = 0xc018aa3f
	uffdRegister      = 0xc020aa00
	uffdVersion       = 0xaa
	uffdFeatureRemove = 1 << 3
	uffdModeMissing   = 1
)

// hangLimit turns a fault that nobody serves into a failure.
const hangLimit = time.Minute

// FaultingVMM plays Firecracker towards a fault handler, with a real userfaultfd.
type FaultingVMM struct {
	// Regions is the guest's memory. Touch it only through system calls: a
	// goroutine that waits for a page would stop the garbage collector.
	Regions [][]byte
	// FD is the userfaultfd.
	FD int
	t  *testing.T
}

func newUserfaultfd() (int, error) {
	const flags = unix.O_CLOEXEC | unix.O_NONBLOCK
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, flags, 0, 0)
	if errno != 0 {
		device, err := os.OpenFile("/dev/userfaultfd", os.O_RDWR, 0)
		if err != nil {
			return 0, fmt.Errorf("%w; %w", errno, err)
		}
		defer device.Close()
		if fd, _, errno = unix.Syscall(unix.SYS_IOCTL, device.Fd(), uffdNew, flags); errno != 0 {
			return 0, errno
		}
	}
	return int(fd), nil
}

// RequireUserfaultfd skips the test if this user cannot have one.
func RequireUserfaultfd(t *testing.T) {
	t.Helper()
	fd, err := newUserfaultfd()
	if err != nil {
		fmt.Fprintf(os.Stderr, "!!! SKIPPING %s: no userfaultfd (%v) !!!\n", t.Name(), err)
		t.SkipNow()
	}
	require.NoError(t, unix.Close(fd))
}

// NewFaultingVMM maps and registers a region of each size, until the test ends.
func NewFaultingVMM(t *testing.T, sizes ...int64) *FaultingVMM {
	RequireUserfaultfd(t)
	v := &FaultingVMM{t: t, FD: got(newUserfaultfd()).ok(t)}
	t.Cleanup(func() { _ = unix.Close(v.FD) })
	v.ioctl(uffdAPI, [4]uint64{uffdVersion, uffdFeatureRemove})
	for _, size := range sizes {
		// The spare page keeps the regions apart.
		mapping := got(unix.Mmap(-1, 0, int(size)+page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)).ok(t)
		t.Cleanup(func() { _ = unix.Munmap(mapping) })
		v.ioctl(uffdRegister, [4]uint64{addressOf(mapping), uint64(size), uffdModeMissing})
		v.Regions = append(v.Regions, mapping[:size])
	}
	return v
}

func addressOf(memory []byte) uint64 { return uint64(uintptr(unsafe.Pointer(&memory[0]))) }

func (v *FaultingVMM) ioctl(number uintptr, request [4]uint64) {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(v.FD), number, uintptr(unsafe.Pointer(&request)))
	require.Zero(v.t, errno)
}

// Handshake returns the message that describes the regions.
func (v *FaultingVMM) Handshake() []byte {
	var regions []map[string]uint64
	var offset uint64
	for _, region := range v.Regions {
		size := uint64(len(region))
		regions = append(regions, map[string]uint64{
			"base_host_virt_addr": addressOf(region), "size": size, "offset": offset, "page_size": page, "page_size_kib": page,
		})
		offset += size
	}
	return got(json.Marshal(regions)).ok(v.t)
}

// Connect hands the memory to the handler that listens at socket.
func (v *FaultingVMM) Connect(socket string) {
	conn := got(fsutil.DialUnix(v.t.Context(), socket)).ok(v.t)
	v.t.Cleanup(func() { conn.Close() })
	_, _, err := conn.(*net.UnixConn).WriteMsgUnix(v.Handshake(), unix.UnixRights(v.FD), nil)
	require.NoError(v.t, err)
}

// Touch starts to read a part of a region from within the kernel, as KVM does.
// The channel gives the content once every page has been served, or nil.
func (v *FaultingVMM) Touch(memory []byte) <-chan []byte {
	done := make(chan []byte, 1)
	go func() {
		defer close(done)
		fd, err := unix.MemfdCreate("guest", unix.MFD_CLOEXEC)
		if err != nil {
			return
		}
		file, content := os.NewFile(uintptr(fd), "guest"), make([]byte, len(memory))
		defer file.Close()
		if _, err = file.Write(memory); err == nil {
			_, err = file.ReadAt(content, 0)
		}
		if err == nil {
			done <- content
		}
	}()
	return done
}

// Read is Touch that waits.
func (v *FaultingVMM) Read(memory []byte) []byte {
	v.t.Helper()
	select {
	case content := <-v.Touch(memory):
		require.NotNil(v.t, content, "the guest's memory cannot be read")
		return content
	case <-time.After(hangLimit):
		require.FailNow(v.t, "a page fault was never served")
		return nil
	}
}
