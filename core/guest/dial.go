package guest

import (
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/guest/wire"
)

// Connect returns a client of the guest behind a VMM's Unix socket. A vsock
// socket must first be told the guest port to connect to.
func Connect(socket string, vsock bool) *Client {
	return NewClient(SocketDialer(socket, vsock, wire.VsockPort))
}

// SocketDialer is Connect's, for any port.
func SocketDialer(socket string, vsock bool, port int) Dialer {
	return func(ctx context.Context) (net.Conn, error) {
		conn, err := fsutil.DialUnix(ctx, socket)
		if err != nil || !vsock {
			return conn, err
		}
		defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })()
		if err := connectVsock(conn, port); err != nil {
			conn.Close()
			return nil, fmt.Errorf("connecting to the agent's vsock port: %w", err)
		}
		return conn, nil
	}
}

func connectVsock(conn net.Conn, port int) error {
	// In one write: the VMM drops a connection whose line arrives in parts.
	if _, err := conn.Write(fmt.Appendf(nil, "CONNECT %d\n", port)); err != nil {
		return err
	}
	line, err := expectLine(conn, 32)
	if err == nil && !strings.HasPrefix(line, "OK ") {
		err = fmt.Errorf("the VMM answered %q", line)
	}
	return err
}

// expectLine reads up to a newline and no further: the guest's bytes may follow at once.
func expectLine(conn io.Reader, limit int) (string, error) {
	line := make([]byte, 0, limit)
	for len(line) < limit {
		var next [1]byte
		if _, err := io.ReadFull(conn, next[:]); err != nil {
			return "", err
		}
		if next[0] == '\n' {
			break
		}
		line = append(line, next[0])
	}
	return string(line), nil
}
