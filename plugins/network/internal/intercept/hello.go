package intercept

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"time"
)

const (
	// helloTimeout allows for an emulated guest, which may load its roots after it connects.
	helloTimeout    = 2 * time.Minute
	maxHelloBytes   = 64 << 10
	handshakeRecord = 0x16
)

// replayed is a connection that first gives again what has been read from it.
type replayed struct {
	net.Conn
	seen bytes.Buffer
}

func (r *replayed) Read(p []byte) (int, error) {
	if r.seen.Len() > 0 {
		return r.seen.Read(p)
	}
	return r.Conn.Read(p)
}

// listen waits for either end to speak, since in some protocols the server is
// first. It returns the guest's ClientHello if that is how the talk begins.
func listen(guest, server net.Conn) (hello *tls.ClientHelloInfo, fromGuest, fromServer *replayed) {
	fromGuest, fromServer = &replayed{Conn: guest}, &replayed{Conn: server}
	_ = guest.SetReadDeadline(time.Now().Add(helloTimeout))
	heard := make(chan struct{})
	go func() {
		defer close(heard)
		_, _ = io.CopyN(&fromServer.seen, server, 1)
		_ = guest.SetReadDeadline(time.Now())
	}()
	hello = readHello(fromGuest)
	_ = server.SetReadDeadline(time.Now())
	<-heard
	_, _ = guest.SetReadDeadline(time.Time{}), server.SetReadDeadline(time.Time{})
	if fromServer.seen.Len() > 0 {
		hello = nil
	}
	return hello, fromGuest, fromServer
}

// readHello has crypto/tls parse the hello, in a handshake that can send nothing.
func readHello(guest *replayed) (hello *tls.ClientHelloInfo) {
	source := io.TeeReader(io.LimitReader(guest.Conn, maxHelloBytes), &guest.seen)
	first := make([]byte, 1)
	if _, err := io.ReadFull(source, first); err != nil || first[0] != handshakeRecord {
		return nil
	}
	_ = tls.Server(mute{guest.Conn, io.MultiReader(bytes.NewReader(first), source)}, &tls.Config{
		GetConfigForClient: func(info *tls.ClientHelloInfo) (*tls.Config, error) {
			hello = info
			return nil, errors.ErrUnsupported
		},
	}).Handshake()
	return hello
}

type mute struct {
	net.Conn
	source io.Reader
}

func (m mute) Read(p []byte) (int, error) { return m.source.Read(p) }
func (mute) Write([]byte) (int, error)    { return 0, errors.ErrUnsupported }
