package fsutil

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"syscall"
)

// maxSocketPath is what fits in a sockaddr_un.
const maxSocketPath = 107

// DialUnix connects to a socket, however long its path is.
func DialUnix(ctx context.Context, path string) (conn net.Conn, err error) {
	err = withShortPath(path, func(short string) error {
		conn, err = new(net.Dialer).DialContext(ctx, "unix", short)
		return err
	})
	return conn, err
}

// Listen listens on a socket, however long its path is. Closing it leaves the path.
func Listen(path string) (listener *net.UnixListener, err error) {
	err = withShortPath(path, func(short string) error {
		if listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: short, Net: "unix"}); err == nil {
			listener.SetUnlinkOnClose(false)
		}
		return err
	})
	return listener, err
}

// ListenUnix is Listen for a socket that another process inherits.
func ListenUnix(path string) (*os.File, error) {
	listener, err := Listen(path)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	return listener.File()
}

func withShortPath(path string, use func(short string) error) error {
	if len(path) <= maxSocketPath {
		return use(path)
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path)))
}

// WithDescriptor keeps the descriptor of a file or a socket valid, even if that is closed meanwhile.
func WithDescriptor(file syscall.Conn, use func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = use(int(fd)) })
	return cmp.Or(closed, err)
}
