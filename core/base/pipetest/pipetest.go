// Package pipetest has connections in memory, on which a wait counts as blocked in a synctest bubble.
// Unlike those of net.Pipe they have a buffer and can be half closed, as sockets can.
package pipetest

import (
	"bytes"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

// capacity is how far a writer may run ahead of its reader.
const capacity = 256 << 10

// stream is one direction of a pipe.
type stream struct {
	mu                          sync.Mutex
	changed                     sync.Cond
	buffer                      bytes.Buffer
	readerGone, writerGone      bool
	readDeadline, writeDeadline time.Time
}

func (s *stream) change(edit func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit()
	s.changed.Broadcast()
}

// wait needs mu.
func (s *stream) wait(deadline time.Time) {
	if !deadline.IsZero() {
		defer time.AfterFunc(time.Until(deadline), func() { s.change(func() {}) }).Stop()
	}
	s.changed.Wait()
}

func passed(deadline time.Time) bool { return !deadline.IsZero() && !time.Now().Before(deadline) }

type conn struct {
	in, out *stream
	address net.Addr
}

// Pipe returns both ends of a connection.
func Pipe() (net.Conn, net.Conn) { return pipeAt(&net.TCPAddr{}) }

func pipeAt(address net.Addr) (net.Conn, net.Conn) {
	there, back := new(stream), new(stream)
	there.changed.L, back.changed.L = &there.mu, &back.mu
	return &conn{back, there, address}, &conn{there, back, address}
}

func (c *conn) Read(buffer []byte) (int, error) {
	s := c.in
	s.mu.Lock()
	defer s.mu.Unlock()
	for ; ; s.wait(s.readDeadline) {
		switch {
		case s.readerGone:
			return 0, net.ErrClosed
		case passed(s.readDeadline):
			return 0, os.ErrDeadlineExceeded
		case s.buffer.Len() > 0:
			s.changed.Broadcast()
			return s.buffer.Read(buffer)
		case s.writerGone:
			return 0, io.EOF
		}
	}
}

func (c *conn) Write(data []byte) (int, error) {
	s := c.out
	s.mu.Lock()
	defer s.mu.Unlock()
	for ; ; s.wait(s.writeDeadline) {
		switch {
		case s.writerGone:
			return 0, net.ErrClosed
		case s.readerGone:
			return 0, syscall.EPIPE
		case passed(s.writeDeadline):
			return 0, os.ErrDeadlineExceeded
		case s.buffer.Len() < capacity:
			s.changed.Broadcast()
			return s.buffer.Write(data)
		}
	}
}

func (c *conn) CloseWrite() error {
	c.out.change(func() { c.out.writerGone = true })
	return nil
}

func (c *conn) Close() error {
	c.in.change(func() { c.in.readerGone = true })
	return c.CloseWrite()
}

func (c *conn) SetReadDeadline(deadline time.Time) error {
	c.in.change(func() { c.in.readDeadline = deadline })
	return nil
}

func (c *conn) SetWriteDeadline(deadline time.Time) error {
	c.out.change(func() { c.out.writeDeadline = deadline })
	return nil
}

func (c *conn) SetDeadline(deadline time.Time) error {
	_ = c.SetReadDeadline(deadline)
	return c.SetWriteDeadline(deadline)
}

func (c *conn) LocalAddr() net.Addr  { return c.address }
func (c *conn) RemoteAddr() net.Addr { return c.address }

// Listener accepts the connections that its Dial makes.
type Listener struct {
	address  net.Addr
	incoming chan net.Conn
	closed   chan struct{}
	once     sync.Once
}

// Listen opens no socket. The address is only what the connections report.
func Listen(address net.Addr) *Listener {
	return &Listener{address: address, incoming: make(chan net.Conn), closed: make(chan struct{})}
}

// Dial is refused once the listener is closed.
func (l *Listener) Dial() (net.Conn, error) {
	ours, theirs := pipeAt(l.address)
	select {
	case l.incoming <- theirs:
		return ours, nil
	case <-l.closed:
		return nil, &net.OpError{Op: "dial", Net: "pipe", Addr: l.address, Err: syscall.ECONNREFUSED}
	}
}

// Accept waits for a Dial.
func (l *Listener) Accept() (net.Conn, error) {
	select {
	case accepted := <-l.incoming:
		return accepted, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

// Close leaves the accepted connections open.
func (l *Listener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

// Addr returns what Listen was given.
func (l *Listener) Addr() net.Addr { return l.address }
