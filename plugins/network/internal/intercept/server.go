package intercept

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

const (
	handshakeTimeout = 30 * time.Second
	// maxServerConnections has room for an HTTP/2 server to drain old ones.
	maxServerConnections = 4
)

// server is the real one behind one of the guest's connections.
type server struct {
	name string
	// lifetime ends with the guest's connection.
	lifetime context.Context
	// open is used first, and dial after that.
	open net.Conn
	used atomic.Bool
	dial dialer

	// The transport is made at the first request, when the guest's protocol is known.
	prepare   sync.Once
	transport *http.Transport
}

func (s *server) send(request *http.Request) (*http.Response, error) {
	s.prepare.Do(func() {
		s.transport = &http.Transport{
			DisableCompression: true, ExpectContinueTimeout: time.Second, IdleConnTimeout: idleTimeout,
			MaxConnsPerHost: maxServerConnections, MaxResponseHeaderBytes: 4 * maxHeaderBytes, HTTP2: http2, Protocols: &http.Protocols{},
		}
		s.transport.Protocols.SetHTTP1(request.ProtoMajor == 1)
		s.transport.Protocols.SetHTTP2(request.ProtoMajor == 2)
		config := &tls.Config{ServerName: s.name, NextProtos: []string{"http/1.1"}}
		if request.ProtoMajor == 2 {
			config.NextProtos = []string{"h2"}
		}
		s.transport.DialTLSContext = func(context.Context, string, string) (net.Conn, error) { return s.connect(config) }
	})
	return s.transport.RoundTrip(request)
}

// connect returns only a connection whose certificate the system's roots vouch for.
func (s *server) connect(config *tls.Config) (net.Conn, error) {
	if !s.used.Swap(true) {
		// The server may have tired of it while the guest was making up its request.
		conn, err := s.handshake(s.open, config)
		if _, unverified := errors.AsType[*tls.CertificateVerificationError](err); err == nil || unverified {
			return conn, err
		}
	}
	conn, err := s.dial(s.lifetime)
	if err != nil {
		return nil, err
	}
	return s.handshake(redialled{conn, context.AfterFunc(s.lifetime, func() { conn.Close() })}, config)
}

func (s *server) handshake(plain net.Conn, config *tls.Config) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(s.lifetime, handshakeTimeout)
	defer cancel()
	conn := tls.Client(plain, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		plain.Close()
		return nil, err
	}
	return conn, nil
}

// redialled is a connection that ends with the guest's, if not before.
type redialled struct {
	net.Conn
	untie func() bool
}

func (r redialled) Close() error {
	r.untie()
	return r.Conn.Close()
}
