// Package forward passes a request, of any kind, to the node of a cluster that must answer it.
package forward

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"sync"
	"time"

	"github.com/forkd/forkd/core/cluster"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	// hopHeader has the number of hops, and how the client had connected. It is believed only of a node.
	hopHeader = "Forkd-Hop"
	maxHops   = 3
	// patience is how long a call waits for a node that is restarting, or is about to be found lost.
	patience, retryDelay = 10 * time.Second, 200 * time.Millisecond
)

// Aim says what a request is for. The zero value is the node that has it.
type Aim struct {
	Sandbox string
	// Home names an owner, for the node with its volumes. Settle gives it one if it has none.
	Home   *string
	Settle bool
	// Topic is for calls that must meet on one node, whichever that is.
	Topic string
}

// Router stands before the whole API.
type Router struct {
	Cluster *cluster.Cluster
	Here    http.Handler
	Aim     func(*http.Request) Aim
	// Fail answers with an error, and Break comes before a reply is broken off.
	Fail        func(http.ResponseWriter, *http.Request, error)
	Break       func(http.ResponseWriter, *http.Request)
	HangUpAfter func(http.ResponseWriter)

	once  sync.Once
	peers http.Handler
}

// hop is what a node needs in order to treat a forwarded request as the client's own.
type hop struct {
	count         int
	remote, local string
	secure        bool
}

func hopOf(r *http.Request) (h hop) {
	if cluster.IsFromNode(r) {
		_, _ = fmt.Sscanf(r.Header.Get(hopHeader), "%d %q %q %t", &h.count, &h.remote, &h.local, &h.secure)
	} else if local, ok := r.Context().Value(http.LocalAddrContextKey).(net.Addr); ok {
		h = hop{remote: r.RemoteAddr, local: local.String(), secure: r.TLS != nil}
	}
	return h
}

func (h hop) restore(r *http.Request) *http.Request {
	if r.Header.Del(hopHeader); h.count == 0 {
		return r
	}
	local, _ := netip.ParseAddrPort(h.local)
	r = r.WithContext(context.WithValue(r.Context(), http.LocalAddrContextKey, net.TCPAddrFromAddrPort(local)))
	if r.RemoteAddr, r.TLS = h.remote, nil; h.secure {
		r.TLS = &tls.ConnectionState{HandshakeComplete: true}
	}
	return r
}

func (f *Router) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	h := hopOf(r)
	if cluster.IsFromNode(r) && h.count == 0 {
		f.once.Do(func() { f.peers = f.Cluster.Handler() })
		f.peers.ServeHTTP(w, r)
		return
	}
	aim := f.Aim(r)
	for began, doubt := time.Now(), h.count > 0; ; doubt = true {
		node, err := f.find(r.Context(), aim, doubt)
		if err == nil && node == nil {
			f.Here.ServeHTTP(w, h.restore(r))
			return
		} else if err == nil && h.count >= maxHops {
			err = errdefs.Unavailable.Errorf("the nodes do not agree yet on which of them is to answer: try again")
		} else if err == nil {
			err = f.send(w, r, node, h)
		}
		if err == nil {
			return
		} else if !errors.Is(err, cluster.ErrUnsent) || time.Since(began) > patience || r.Context().Err() != nil {
			f.Fail(w, r, err)
			return
		} else if aim.Topic == "" {
			time.Sleep(retryDelay)
		}
	}
}

// find leaves a topic's call where it is on second thought: any node can answer that.
func (f *Router) find(ctx context.Context, aim Aim, doubt bool) (*cluster.Node, error) {
	switch {
	case aim.Sandbox != "":
		return f.Cluster.Locate(ctx, aim.Sandbox, doubt)
	case aim.Home != nil:
		return f.Cluster.Home(ctx, *aim.Home, aim.Settle)
	case aim.Topic != "" && !doubt:
		return f.Cluster.Meeting(aim.Topic), nil
	}
	return nil, nil
}

// send has answered unless it returns an error.
func (f *Router) send(w http.ResponseWriter, r *http.Request, node *cluster.Node, h hop) (unsent error) {
	ctx, cancel := f.Cluster.WhileThere(r.Context(), node)
	defer cancel()
	defer func() {
		if broken := recover(); broken != nil {
			f.Break(w, r)
			panic(broken)
		}
	}()
	proxy := &httputil.ReverseProxy{
		Transport: f.Cluster.Transport(), BufferPool: buffers{}, ErrorLog: quiet,
		Rewrite: func(call *httputil.ProxyRequest) {
			out := call.Out
			out.URL.Scheme, out.URL.Host, out.URL.RawQuery = "https", node.Address, r.URL.RawQuery
			for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
				if values := r.Header[name]; values != nil {
					out.Header[name] = values
				}
			}
			out.Header.Set(hopHeader, fmt.Sprintf("%d %q %q %t", h.count+1, h.remote, h.local, h.secure))
			if out.Body != nil {
				out.Body = io.NopCloser(r.Body) // a connection that fails would close it
			}
		},
		ModifyResponse: func(reply *http.Response) error {
			if reply.Close && reply.StatusCode >= http.StatusBadRequest {
				f.HangUpAfter(w)
			} else if r.ContentLength != 0 && reply.ContentLength < 0 { // a stream may begin before its request has ended
				_ = http.NewResponseController(w).EnableFullDuplex()
			}
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			if !errors.Is(err, cluster.ErrUnsent) {
				panic(http.ErrAbortHandler) // the reply is lost, as it would be to a client of that node
			}
			unsent = errdefs.Unavailable.Errorf("node %s is to answer this, and %w", node.Name, err)
		},
	}
	proxy.ServeHTTP(w, r.WithContext(ctx))
	return unsent
}

var quiet = log.New(io.Discard, "", 0)

type buffers struct{}

const bufferSize = 64 << 10

var spareBuffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

func (buffers) Get() []byte       { return spareBuffers.Get().(*[bufferSize]byte)[:] }
func (buffers) Put(buffer []byte) { spareBuffers.Put((*[bufferSize]byte)(buffer)) }
