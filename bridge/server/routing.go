package server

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
	"strings"
	"sync"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/cluster"
	"github.com/forkd/forkd/core/cluster/peer"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/tenant"
)

const (
	// hopHeader has the number of hops, and how the client had connected. It is believed only of a node.
	hopHeader = "Forkd-Hop"
	maxHops   = 3
	// patience is how long a call waits for a node that is restarting, or is about to be found lost.
	patience, retryDelay = 10 * time.Second, 200 * time.Millisecond
)

// Target says what a request is for. The zero value is the node that has it.
type Target struct {
	Sandbox string
	// Home names an owner, for the node with its volumes. Settle gives it one if it has none.
	Home   *string
	Settle bool
	// Topic is for calls that must meet on one node, whichever that is.
	Topic string
}

// TicketTopic brings the dashboard's tickets to the node that issued them.
const TicketTopic = "tickets"

// TargetOf is for a call of the REST API or of E2B's control plane, whose paths are alike.
func (s *Server) TargetOf(r *http.Request, token string) Target {
	caller, known := s.identify(token)
	if !known {
		return Target{}
	}
	path := strings.TrimPrefix(strings.TrimPrefix(r.URL.Path, "/v1"), "/v2")
	kind, rest, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	name, verb, _ := strings.Cut(rest, "/")
	switch key := r.Header.Get(api.IdempotencyKey); {
	case kind == "sandboxes" && name != "":
		return Target{Sandbox: name}
	case kind == "snapshots" && history.OwnerOfCheckpoint(name) != "":
		return Target{Sandbox: history.OwnerOfCheckpoint(name)}
	case kind == "volumes" || kind == "workspaces":
		return Target{Home: &caller, Settle: r.Method == http.MethodPost && name == ""}
	// An upload, its build, that build's log and its place in the list are all on one node.
	case kind == "uploads" || (kind == "snapshots" && (name == "" || verb == "log" || r.Method == http.MethodDelete)):
		return Target{Topic: "builds " + caller}
	case kind == "dashboard":
		return Target{Topic: TicketTopic}
	// A call that is sent again may come to another node, and only the first knows its key.
	case key != "" && (kind == "sandboxes" || kind == "tenants"):
		return Target{Topic: "call " + key}
	}
	return Target{}
}

// Router passes a request, of any kind, to the node of a cluster that must answer it. That node authenticates and audits it as any other.
type Router struct {
	Cluster *cluster.Cluster
	// Here answers clients on this node, and Peers the calls of other nodes.
	Here, Peers http.Handler
	Target      func(*http.Request) Target
	// Fail answers with an error, and Break comes before a reply is broken off.
	Fail  func(http.ResponseWriter, *http.Request, error)
	Break func(http.ResponseWriter, *http.Request)
}

// hop is what a node needs in order to treat a forwarded request as the client's own.
type hop struct {
	count         int
	remote, local string
	secure        bool
}

func hopOf(r *http.Request) (h hop) {
	if peer.IsFromNode(r) {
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

func (rt *Router) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// A node acts for the administrator, and so does the search for a node, which comes before authentication.
	h, asAdmin := hopOf(r), tenant.As(r.Context(), tenant.Admin)
	if peer.IsFromNode(r) && h.count == 0 {
		rt.Peers.ServeHTTP(w, r.WithContext(asAdmin))
		return
	}
	target := rt.Target(r)
	for began, doubt := time.Now(), h.count > 0; ; doubt = true {
		node, err := rt.find(asAdmin, target, doubt)
		if err == nil && node == nil {
			rt.Here.ServeHTTP(w, h.restore(r))
			return
		} else if err == nil && h.count >= maxHops {
			err = errdefs.Unavailable.Errorf("the nodes do not agree yet on which of them is to answer: try again")
		} else if err == nil {
			err = rt.send(w, r, node, h)
		}
		if err == nil {
			return
		} else if !errors.Is(err, peer.ErrUnsent) || time.Since(began) > patience || r.Context().Err() != nil {
			rt.Fail(w, r, err)
			return
		} else if target.Topic == "" {
			time.Sleep(retryDelay)
		}
	}
}

// find leaves a topic's call where it is on second thought: any node can answer that.
func (rt *Router) find(ctx context.Context, target Target, doubt bool) (*cluster.Node, error) {
	switch {
	case target.Sandbox != "":
		return rt.Cluster.Migrator.Locate(ctx, target.Sandbox, doubt)
	case target.Home != nil:
		return rt.Cluster.Quotas.Home(ctx, *target.Home, target.Settle)
	case target.Topic != "" && !doubt:
		return rt.Cluster.Members.Coordinator(target.Topic), nil
	}
	return nil, nil
}

// send has answered unless it returns an error.
func (rt *Router) send(w http.ResponseWriter, r *http.Request, node *cluster.Node, h hop) (unsent error) {
	ctx, cancel := rt.Cluster.Members.WhileLive(r.Context(), node)
	defer cancel()
	defer func() {
		if broken := recover(); broken != nil {
			rt.Break(w, r)
			panic(broken)
		}
	}()
	proxy := &httputil.ReverseProxy{
		Transport: rt.Cluster.Peers.Transport, BufferPool: buffers{}, ErrorLog: quiet,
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
				HangUpAfter(w)
			} else if r.ContentLength != 0 && reply.ContentLength < 0 { // a stream may begin before its request has ended
				_ = http.NewResponseController(w).EnableFullDuplex()
			}
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			if !errors.Is(err, peer.ErrUnsent) {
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

var bufferPool = sync.Pool{New: func() any { return new([bufferSize]byte) }}

func (buffers) Get() []byte       { return bufferPool.Get().(*[bufferSize]byte)[:] }
func (buffers) Put(buffer []byte) { bufferPool.Put((*[bufferSize]byte)(buffer)) }
