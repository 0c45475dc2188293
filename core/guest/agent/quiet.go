package agent

import (
	"cmp"
	"io"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// quietFile reads and writes a non-blocking file without telling Go's scheduler. An ordinary system call wakes the
// runtime's monitor thread, whose switches and timers cost a guest more than all the rest of a short call.
type quietFile struct {
	raw syscall.RawConn
	// endless hides the end of file that a serial port reads while no host is connected.
	endless bool
	// streak counts the reads since the last wait.
	streak int
}

// longestStreak is where a reader wakes the monitor after all, since nothing else would preempt it.
const longestStreak = 16

func quiet(file *os.File) *quietFile {
	raw, _ := file.SyscallConn() // it fails only for a nil file
	return &quietFile{raw: raw}
}

func rawTransfer(call, fd uintptr, buffer []byte) (int, error) {
	for {
		switch n, _, errno := unix.RawSyscall(call, fd, uintptr(unsafe.Pointer(unsafe.SliceData(buffer))), uintptr(len(buffer))); errno {
		case 0:
			return int(n), nil
		case unix.EINTR:
		default:
			return 0, errno
		}
	}
}

func (f *quietFile) Read(buffer []byte) (n int, err error) {
	if f.streak++; f.streak == longestStreak {
		_, _, _ = unix.Syscall(unix.SYS_GETPID, 0, 0, 0)
	}
	closed := f.raw.Read(func(fd uintptr) bool {
		if n, err = rawTransfer(unix.SYS_READ, fd, buffer); n == 0 && err == nil {
			err = io.EOF
		}
		if err == unix.EAGAIN || (err == io.EOF && f.endless) { //nolint:errorlint // neither is wrapped
			f.streak = 0
			return false
		}
		return true
	})
	return n, cmp.Or(closed, err)
}

func (f *quietFile) Write(data []byte) (written int, err error) {
	closed := f.raw.Write(func(fd uintptr) bool {
		for err = nil; err == nil && written < len(data); {
			var n int
			n, err = rawTransfer(unix.SYS_WRITE, fd, data[written:])
			written += n
		}
		return err != unix.EAGAIN //nolint:errorlint // it is not wrapped
	})
	return written, cmp.Or(closed, err)
}
