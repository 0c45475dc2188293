// Package relay joins two connections.
package relay

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"time"
)

// acceptDelay follows a failure such as a lack of descriptors.
const bufferSize, acceptDelay = 128 << 10, 100 * time.Millisecond

// Conn is a connection whose directions end one at a time.
type Conn interface {
	io.ReadWriteCloser
	CloseWrite() error
}

// Serve gives each TCP connection to pass, in a goroutine of its own. It closes the listener and returns when ctx ends.
func Serve(ctx context.Context, listener net.Listener, pass func(Conn)) {
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	for conn, err := listener.Accept(); !errors.Is(err, net.ErrClosed); conn, err = listener.Accept() {
		if err == nil {
			go pass(conn.(Conn))
		} else {
			time.Sleep(acceptDelay)
		}
	}
}

// Join copies both ways until both have ended, a read fails or ctx ends. It closes both.
func Join(ctx context.Context, a, b Conn) error {
	breakOff := func() {
		Reset(a)
		Reset(b)
	}
	stop := context.AfterFunc(ctx, breakOff)
	ended := make(chan error, 2)
	for _, pair := range [][2]Conn{{a, b}, {b, a}} {
		go func() {
			err := pass(pair[0], pair[1])
			if ended <- err; err != nil {
				breakOff()
			}
		}()
	}
	err := cmp.Or(<-ended, <-ended)
	stop()
	a.Close()
	b.Close()
	return err
}

// pass stops quietly when to takes no more: its last words may still be on their way back.
func pass(to, from Conn) error {
	buffer := make([]byte, bufferSize)
	for {
		n, err := from.Read(buffer)
		if n > 0 && !deliver(to, buffer[:n]) {
			return nil
		}
		if errors.Is(err, io.EOF) {
			_ = to.CloseWrite()
			return nil
		} else if err != nil {
			return err
		}
	}
}

func deliver(to Conn, data []byte) bool {
	_, err := to.Write(data)
	return err == nil
}

// Reset closes a connection so that its peer does not take what it has got for the whole.
func Reset(conn io.Closer) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	conn.Close()
}
