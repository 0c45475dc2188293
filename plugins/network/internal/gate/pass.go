package gate

import (
	"context"
	"io"
	"maps"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/plugins/network/internal/intercept"
)

// MaxPasses is how many flows of one guest the helper carries itself.
const MaxPasses = 1024

const dialTimeout = 30 * time.Second

// Pass lets the helper carry one flow, until it is closed or a new policy denies the flow.
type Pass struct {
	gate  *Gate
	flow  Flow
	proxy atomic.Pointer[intercept.Proxy]
	valid context.Context
	end   context.CancelFunc
}

// Open is Admit for a flow that the helper carries. It returns nil for one that is denied.
func (g *Gate) Open(flow Flow) *Pass {
	pass := &Pass{gate: g, flow: flow}
	pass.valid, pass.end = context.WithCancel(g.open)
	if !g.hold(pass) {
		g.TurnAway(flow)
		pass.Close()
		return nil
	}
	// Rules that come meanwhile may look at the pass before it has its proxy.
	for current := g.rules.Load(); ; {
		switch g.admit(current, flow) {
		case Deny:
			pass.Close()
			return nil
		case Intercept:
			pass.proxy.Store(current.proxy)
		case Allow:
			pass.proxy.Store(nil)
		}
		decided := current
		if current = g.rules.Load(); current == decided {
			return pass
		}
	}
}

func (g *Gate) hold(pass *Pass) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.passes) >= MaxPasses {
		return false
	}
	g.passes[pass] = struct{}{}
	return true
}

func (g *Gate) held() []*Pass {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Keys(g.passes))
}

// Close gives the pass back.
func (p *Pass) Close() {
	p.end()
	p.gate.mu.Lock()
	defer p.gate.mu.Unlock()
	delete(p.gate.passes, p)
}

// OnEnd calls end when the pass has ended, unless stop is called first.
func (p *Pass) OnEnd(end func()) (stop func() bool) { return context.AfterFunc(p.valid, end) }

// Dial connects from the host to the flow's destination.
func (p *Pass) Dial() (net.Conn, error) { return p.dial(p.valid) }

func (p *Pass) dial(ctx context.Context) (net.Conn, error) {
	return (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, p.flow.Protocol+"4", p.flow.Destination.String())
}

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
	var server net.Conn
	proxy := p.proxy.Load()
	if proxy == nil {
		var err error
		if server, err = p.Dial(); err != nil {
			return
		}
		defer server.Close()
	}
	guest, err := accept()
	if err != nil {
		return
	}
	defer guest.Close()
	if proxy != nil {
		defer p.OnEnd(guest.Reset)()
		proxy.Serve(p.valid, guest, p.dial)
		return
	}
	p.splice(guest, TCPStream{server.(*net.TCPConn)})
}

func (p *Pass) splice(guest, server Stream) {
	reset := func() {
		guest.Reset()
		server.Reset()
	}
	defer p.OnEnd(reset)()
	done := make(chan struct{})
	pour := func(to, from Stream) {
		if _, err := io.Copy(to, from); err != nil {
			reset()
		}
		_ = to.CloseWrite()
		done <- struct{}{}
	}
	go pour(guest, server)
	go pour(server, guest)
	<-done
	<-done
}

// TCPStream is a Stream on one of the kernel's sockets.
type TCPStream struct{ *net.TCPConn }

func (s TCPStream) Reset() {
	_ = s.SetLinger(0)
	s.Close()
}
