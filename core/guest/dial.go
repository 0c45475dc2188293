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
	const maxVsockAnswer = 32
	// In one write: the VMM drops a connection whose line arrives in parts.
	if _, err := conn.Write(fmt.Appendf(nil, "CONNECT %d\n", port)); err != nil {
		return err
	}
	// Up to the newline and no further: the guest's bytes may follow at once.
	var line []byte
	for next := make([]byte, 1); len(line) < maxVsockAnswer; line = append(line, next[0]) {
		if _, err := io.ReadFull(conn, next); err != nil {
			return err
		} else if next[0] == '\n' {
			break
		}
	}
	if !strings.HasPrefix(string(line), "OK ") {
		return fmt.Errorf("the VMM answered %q", line)
	}
	return nil
}
