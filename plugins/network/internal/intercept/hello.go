package intercept

import (
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"time"

	"github.com/forkd/forkd/plugins/network/internal/inspect"
)

const (
	// helloTimeout allows for an emulated guest, which may load its roots after it connects.
	helloTimeout    = 2 * time.Minute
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

func readHello(guest *replayed) *tls.ClientHelloInfo {
	source := io.TeeReader(guest.Conn, &guest.seen)
	first := make([]byte, 1)
	if _, err := io.ReadFull(source, first); err != nil || first[0] != handshakeRecord {
		return nil
	}
	return inspect.ReadHello(io.MultiReader(bytes.NewReader(first), source))
}
