package outbox

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"
)

const (
	sendTimeout     = time.Minute
	maxReplyHeaders = 64 << 10
)

// Sender makes requests through a guest's own link, so that its policy and its secrets apply.
type Sender struct {
	// Dial has the guest connect to a HOST:PORT.
	Dial func(ctx context.Context, address string) (net.Conn, error)
	// Authority signs for the hosts of secrets, as PEM. The host's own roots are trusted too.
	Authority []byte
}

// send follows no redirect and never tries twice.
func (s Sender) send(ctx context.Context, item *Item) {
	ctx, cancel := context.WithTimeoutCause(ctx, sendTimeout, fmt.Errorf("there was no answer in %s", sendTimeout))
	defer cancel()
	var connected atomic.Bool
	trace := &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }}
	request, err := http.NewRequestWithContext(httptrace.WithClientTrace(ctx, trace), item.Method, item.URL, bytes.NewReader(item.Body))
	var reply *http.Response
	if err == nil {
		request.Header.Set("User-Agent", "forkd-outbox")
		for name, value := range item.Headers {
			request.Header.Set(name, value)
		}
		request.Header.Set("Idempotency-Key", item.Key)
		client := http.Client{Transport: s.transport(ctx), CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
		reply, err = client.Do(request)
	}
	if err == nil {
		reply.Body.Close()
		item.Outcome, item.Status, item.Error = Sent, reply.StatusCode, ""
	} else if item.Error = fmt.Sprintf("%.1000s", err.Error()); !connected.Load() {
		item.Outcome = Failed
	}
}

func (s Sender) transport(ctx context.Context) *http.Transport {
	roots, err := x509.SystemCertPool()
	if err != nil {
		roots = x509.NewCertPool()
	}
	roots.AppendCertsFromPEM(s.Authority)
	return &http.Transport{
		// The transport's own context would let a dial outlast the request.
		DialContext:     func(_ context.Context, _, address string) (net.Conn, error) { return s.Dial(ctx, address) },
		TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true, MaxResponseHeaderBytes: maxReplyHeaders,
	}
}
