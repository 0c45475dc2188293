package intercept

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"time"
)

const (
	maxHeaderBytes = 64 << 10
	maxStreams     = 32
	// streamWindow bounds what HTTP/2 buffers of one body.
	streamWindow = 256 << 10
	idleTimeout  = 5 * time.Minute
)

var (
	// protocols leaves HTTP/2 to clients that have nothing else, as gRPC's. The
	// server is then asked in the guest's protocol, which it is sure to speak.
	protocols = []string{"http/1.1", "h2", "http/1.0"}
	http2     = &http.HTTP2Config{
		MaxConcurrentStreams: maxStreams, MaxReadFrameSize: 16 << 10,
		MaxReceiveBufferPerConnection: 4 * streamWindow, MaxReceiveBufferPerStream: streamWindow,
	}
	noLog = log.New(io.Discard, "", 0)
)

// terminate answers the guest's handshake as the host, and serves its requests until it hangs up.
func terminate(ctx context.Context, guest net.Conn, leaf tls.Certificate, handler http.Handler) {
	listener := &oneConnection{Conn: guest, closed: make(chan struct{})}
	context.AfterFunc(ctx, func() { listener.Close() })
	server := &http.Server{
		Handler: handler, ErrorLog: noLog, HTTP2: http2, DisableGeneralOptionsHandler: true,
		MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: helloTimeout, IdleTimeout: idleTimeout,
		BaseContext: func(net.Listener) context.Context { return ctx },
	}
	_ = server.Serve(tls.NewListener(listener, &tls.Config{
		Certificates: []tls.Certificate{leaf}, NextProtos: protocols, SessionTicketsDisabled: true,
	}))
}

// oneConnection is a connection, and the listener that gives it once and ends with it.
type oneConnection struct {
	net.Conn
	accepted bool
	closing  sync.Once
	closed   chan struct{}
}

func (c *oneConnection) Accept() (net.Conn, error) {
	if !c.accepted {
		c.accepted = true
		return c, nil
	}
	<-c.closed
	return nil, net.ErrClosed
}

func (c *oneConnection) Addr() net.Addr { return c.LocalAddr() }

func (c *oneConnection) Close() error {
	defer c.closing.Do(func() { close(c.closed) })
	return c.Conn.Close()
}
