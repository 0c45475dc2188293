package firewall

import (
	"io"
	"net"

	"github.com/forkd/forkd/plugins/network/internal/inspect"
	"github.com/forkd/forkd/plugins/network/internal/intercept"
)

// Stream is the guest's end of a TCP connection.
type Stream interface {
	net.Conn
	CloseWrite() error
	// Reset ends the connection so that the guest cannot take what it has for the whole.
	Reset()
}

// Relay carries a TCP connection to its end. It calls accept once the guest may
// be told that it has a server, and so not at all if there is none.
func (p *Pass) Relay(accept func() (Stream, error)) {
	dialled, err := p.Dial()
	if err != nil {
		return
	}
	server := TCPStream{dialled.(*net.TCPConn)}
	defer server.Close()
	guest, err := accept()
	if err != nil {
		return
	}
	defer guest.Close()
	reset := func() {
		guest.Reset()
		server.Reset()
	}
	defer p.OnEnd(reset)()

	var fromGuest, fromServer io.Reader = guest, server
	if proxy := p.proxy.Load(); proxy != nil {
		fromGuest, fromServer, err = proxy.Serve(p.valid, intercept.Connection{Guest: guest, Server: server, Dial: p.dial, Permit: p.permit})
		if err != nil {
			reset()
		}
		if fromGuest == nil {
			return
		}
	}
	upload, download := copyAll, copyAll
	if p.inspected.Load() {
		conn := inspect.New(inspect.Rules{Permit: p.permit, DefaultHost: p.defaultHost(), WebPort: p.flow.onWebPort()})
		upload, download = conn.Upload, conn.Download
	}
	finish := func(to Stream, err error) {
		if err != nil {
			reset()
		}
		_ = to.CloseWrite()
	}
	uploaded := make(chan struct{})
	go func() {
		defer close(uploaded)
		finish(server, upload(server, fromGuest))
	}()
	finish(guest, download(guest, fromServer))
	<-uploaded
}

func copyAll(to io.Writer, from io.Reader) error {
	_, err := io.Copy(to, from)
	return err
}

// TCPStream is a Stream on one of the kernel's sockets.
type TCPStream struct{ *net.TCPConn }

func (s TCPStream) Reset() {
	_ = s.SetLinger(0)
	s.Close()
}
