package intercept

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"net/textproto"
	"net/url"
	"sync/atomic"

	"github.com/forkd/forkd/core/egress/policy"
)

// host passes the requests of one connection to the real server of one name.
type host struct {
	name    string
	secrets []secret
	server  *server
	// places has one for each request that the sandbox may have in flight.
	places chan struct{}
}

func (h *host) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// A server that fronts many sites routes by Host, and could pass the value to any of them.
	if name, _ := policy.Canonical((&url.URL{Host: r.Host}).Hostname()); name != h.name {
		refuse(w, http.StatusMisdirectedRequest, "the request is for %.100q, and its TLS connection for %q", r.Host, h.name)
		return
	}
	if r.Method == http.MethodConnect {
		refuse(w, http.StatusMethodNotAllowed, "%s has secrets, and cannot be used as a tunnel", h.name)
		return
	}
	select {
	case h.places <- struct{}{}:
		defer func() { <-h.places }()
	default:
		refuse(w, http.StatusTooManyRequests, "the sandbox has reached its limit of %d requests at once to its secrets' hosts", maxRequests)
		return
	}
	_ = http.NewResponseController(w).EnableFullDuplex()
	upload := &upload{ReadCloser: r.Body}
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
			if r.ProtoMajor == 1 && r.ContentLength != 0 && !upload.done.Load() {
				w.Header().Set("Connection", "close")
			}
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
	reply, err := h.server.send(request)
	if err != nil {
		return nil, err
	}
	if err := swap.hideInReply(reply); err != nil {
		reply.Body.Close()
		return nil, err
	}
	return reply, nil
}

// explain quotes only errors that come before any value is sent.
func (h *host) explain(w http.ResponseWriter, err error) {
	if unverified, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		refuse(w, http.StatusBadGateway, "nothing was sent to %s, whose certificate the host does not accept: %q", h.name, unverified.Err)
	} else if errors.Is(err, errTooLarge) {
		refuse(w, http.StatusRequestHeaderFieldsTooLarge, "%v", errTooLarge)
	} else if errors.Is(err, errUnknownCoding) {
		refuse(w, http.StatusBadGateway, "%s answered, but %v", h.name, errUnknownCoding)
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
