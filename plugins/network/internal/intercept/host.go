package intercept

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"net/textproto"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/netpolicy"
)

const (
	handshakeTimeout = 30 * time.Second
	// maxServerConnections has room for an HTTP/2 server to drain old ones.
	maxServerConnections = 4
)

// host passes the requests of one connection to the real server of one name.
type host struct {
	name      string
	secrets   []secret
	transport *http.Transport
	// chooseProtocol runs at the first request, when the guest's is known.
	chooseProtocol sync.Once
}

// newHost uses the open connection first, and dials if the server closes that.
func newHost(ctx context.Context, name string, secrets []secret, open net.Conn, dial dialer) *host {
	var used atomic.Bool
	transport := &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			if !used.Swap(true) {
				return open, nil
			}
			conn, err := dial(ctx)
			if err != nil {
				return nil, err
			}
			return redialled{conn, context.AfterFunc(ctx, func() { conn.Close() })}, nil
		},
		TLSClientConfig: &tls.Config{ServerName: name}, TLSHandshakeTimeout: handshakeTimeout,
		DisableCompression: true, ExpectContinueTimeout: time.Second, IdleConnTimeout: idleTimeout,
		MaxConnsPerHost: maxServerConnections, MaxResponseHeaderBytes: 4 * maxHeaderBytes, HTTP2: http2, Protocols: &http.Protocols{},
	}
	return &host{name: name, secrets: secrets, transport: transport}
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

func (h *host) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// A server that fronts many sites routes by Host, and could pass the value to any of them.
	if name, _ := netpolicy.Canonical((&url.URL{Host: r.Host}).Hostname()); name != h.name {
		refuse(w, http.StatusMisdirectedRequest, "the request is for %.100q, and its TLS connection for %q", r.Host, h.name)
		return
	}
	if r.Method == http.MethodConnect {
		refuse(w, http.StatusMethodNotAllowed, "%s has secrets, and cannot be used as a tunnel", h.name)
		return
	}
	h.chooseProtocol.Do(func() {
		h.transport.Protocols.SetHTTP1(r.ProtoMajor == 1)
		h.transport.Protocols.SetHTTP2(r.ProtoMajor == 2)
	})
	_ = http.NewResponseController(w).EnableFullDuplex()
	upload := &upload{ReadCloser: r.Body}
	closeIfUnread := func() {
		if r.ProtoMajor == 1 && r.ContentLength != 0 && !upload.done.Load() {
			w.Header().Set("Connection", "close")
		}
	}
	w.Header()["Content-Type"] = nil // or net/http would guess one
	(&httputil.ReverseProxy{
		Transport: h, FlushInterval: -1, ErrorLog: noLog,
		Rewrite: func(request *httputil.ProxyRequest) {
			target := request.Out.URL
			target.Scheme, target.Host, target.RawQuery = "https", h.name, r.URL.RawQuery
			if request.Out.Body != nil {
				upload.ReadCloser, request.Out.Body = request.Out.Body, upload
			}
		},
		ModifyResponse: func(*http.Response) error {
			closeIfUnread()
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) { h.explain(w, err) },
	}).ServeHTTP(w, r)
}

// RoundTrip is the only step that handles values: the guest's request and reply have none.
func (h *host) RoundTrip(request *http.Request) (*http.Response, error) {
	swap := newSwap(h.secrets)
	request = request.WithContext(httptrace.WithClientTrace(request.Context(), &httptrace.ClientTrace{
		Got1xxResponse: func(_ int, header textproto.MIMEHeader) error {
			swap.hideInHeader(http.Header(header))
			return nil
		},
	}))
	// The reply to a TRACE is the request.
	if request.Method != http.MethodTrace {
		var err error
		if request.Header, err = swap.reveal(request.Header); err != nil {
			return nil, err
		}
	}
	reply, err := h.transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	swap.hideInHeader(reply.Header)
	if reply.StatusCode != http.StatusSwitchingProtocols {
		reply.Body = swap.hideInBody(reply)
	}
	return reply, nil
}

// explain quotes only errors that come before any value is sent.
func (h *host) explain(w http.ResponseWriter, err error) {
	if unverified, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		refuse(w, http.StatusBadGateway, "nothing was sent to %s, whose certificate the host does not accept: %q", h.name, unverified.Err)
	} else if errors.Is(err, errTooLarge) {
		refuse(w, http.StatusRequestHeaderFieldsTooLarge, "%v", errTooLarge)
	} else {
		refuse(w, http.StatusBadGateway, "%s closed the connection, or did not answer in HTTPS", h.name)
	}
}

func refuse(w http.ResponseWriter, status int, format string, args ...any) {
	w.Header().Set("Connection", "close")
	http.Error(w, "forkd: "+fmt.Sprintf(format, args...), status)
}

// upload notes whether a request's body was read to its end. If the server
// answers before that, the connection is in no state for another request.
type upload struct {
	io.ReadCloser
	done atomic.Bool
}

func (u *upload) Read(p []byte) (int, error) {
	n, err := u.ReadCloser.Read(p)
	if err == io.EOF {
		u.done.Store(true)
	}
	return n, err
}
