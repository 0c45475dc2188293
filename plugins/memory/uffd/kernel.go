package uffd

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/userfaultfd.h.
const (
	ioctlNew      = 0xaa00
	ioctlWake     = 0x8010aa02
	ioctlCopy     = 0xc028aa03
	ioctlZeroPage = 0xc020aa04
	modeDontWake  = 1

	eventFault  = 0x12
	eventRemove = 0x15
)

// event is struct uffd_msg.
type event struct {
	kind      uint8
	_         [7]byte
	arguments [3]uint64
}

func (e event) faultAddress() uint64 { return e.arguments[1] }

func (e event) removedRange() (start, end uint64) { return e.arguments[0], e.arguments[1] }

// faultFD is a VMM's userfaultfd. Go's poller waits on it, so an idle one holds no thread.
type faultFD struct {
	file   *os.File
	raw    syscall.RawConn
	events [16]event
}

// adoptFaultFD closes fd if it fails.
func adoptFaultFD(fd int) (*faultFD, error) {
	target, err := os.Readlink(fmt.Sprintf("/proc/self/fd/%d", fd))
	if err == nil && target != "anon_inode:[userfaultfd]" {
		err = errors.New("its descriptor is not a userfaultfd")
	}
	if err == nil {
		err = unix.SetNonblock(fd, true)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	f := &faultFD{file: os.NewFile(uintptr(fd), "userfaultfd")}
	f.raw, err = f.file.SyscallConn()
	return f, err
}

func (f *faultFD) close() { f.file.Close() }

// setDeadline makes read fail with os.ErrDeadlineExceeded from then on.
func (f *faultFD) setDeadline(deadline time.Time) { _ = f.file.SetReadDeadline(deadline) }

// read returns events that are valid until the next call.
func (f *faultFD) read(wait bool) ([]event, error) {
	var length int
	var failure error
	err := f.raw.Read(func(fd uintptr) bool {
		length, failure = unix.Read(int(fd), unsafe.Slice((*byte)(unsafe.Pointer(&f.events)), unsafe.Sizeof(f.events)))
		if errors.Is(failure, unix.EAGAIN) {
			length, failure = 0, nil
			return !wait
		}
		return true
	})
	if err := cmp.Or(err, failure); err != nil {
		return nil, err
	}
	return f.events[:length/int(unsafe.Sizeof(event{}))], nil
}

// place copies data to an address, or maps the shared page of zeros there if
// data is nil. It wakes nobody, and returns how far it got even if it fails.
func (f *faultFD) place(address uint64, length int64, data []byte) (int64, error) {
	if data == nil {
		request := struct {
			address      uint64
			length, mode int64
			done         int64
		}{address, length, modeDontWake, 0}
		err := f.ioctl(ioctlZeroPage, unsafe.Pointer(&request))
		return max(request.done, 0), err
	}
	request := struct {
		address      uint64
		data         *byte
		length, mode int64
		done         int64
	}{address, &data[0], length, modeDontWake, 0}
	err := f.ioctl(ioctlCopy, unsafe.Pointer(&request))
	return max(request.done, 0), err
}

func (f *faultFD) wake(address uint64) error {
	return f.ioctl(ioctlWake, unsafe.Pointer(&[2]uint64{address, pageSize}))
}

func (f *faultFD) ioctl(number uintptr, request unsafe.Pointer) error {
	var errno syscall.Errno
	err := f.raw.Control(func(fd uintptr) { _, _, errno = unix.Syscall(unix.SYS_IOCTL, fd, number, uintptr(request)) })
	if err == nil && errno != 0 {
		return os.NewSyscallError("userfaultfd", errno)
	}
	return err
}
