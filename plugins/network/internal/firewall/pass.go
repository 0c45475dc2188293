package firewall

import (
	"context"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/plugins/network/internal/intercept"
)

// MaxPasses is how many flows of one guest the helper carries itself.
const MaxPasses = 1024

const dialTimeout = 30 * time.Second

// Pass lets the helper carry one flow, until it is closed or a new policy denies the flow.
type Pass struct {
	firewall *Firewall
	flow     Flow
	proxy    atomic.Pointer[intercept.Proxy]
	valid    context.Context
	end      context.CancelFunc
	// inspected is set if the hosts that the guest asks for are read.
	inspected atomic.Bool

	mu sync.Mutex
	// asked has the latest of those hosts, for the next policy to judge.
	asked []string
}

// Open is Admit for a flow that the helper carries. It returns nil for one that is denied.
func (fw *Firewall) Open(flow Flow) *Pass {
	pass := &Pass{firewall: fw, flow: flow}
	pass.valid, pass.end = context.WithCancel(fw.open)
	pass.inspected.Store(true) // it has carried nothing unread
	if !fw.hold(pass) {
		fw.DenyOverLimit(flow)
		pass.Close()
		return nil
	}
	// Rules that come meanwhile may look at the pass before it has its verdict.
	for current := fw.rules.Load(); ; {
		verdict, proxy := fw.admit(current, flow)
		if verdict == Deny {
			pass.Close()
			return nil
		}
		pass.proxy.Store(proxy)
		pass.inspected.Store(verdict == Intercept)
		decided := current
		if current = fw.rules.Load(); current == decided {
			return pass
		}
	}
}

func (fw *Firewall) hold(pass *Pass) bool {
	fw.mu.Lock()
	defer fw.mu.Unlock()
	if len(fw.passes) >= MaxPasses {
		return false
	}
	fw.passes[pass] = struct{}{}
	return true
}

func (fw *Firewall) held() []*Pass {
	fw.mu.Lock()
	defer fw.mu.Unlock()
	return slices.Collect(maps.Keys(fw.passes))
}

// Close gives the pass back.
func (p *Pass) Close() {
	p.end()
	p.firewall.mu.Lock()
	defer p.firewall.mu.Unlock()
	delete(p.firewall.passes, p)
}

// OnEnd calls end when the pass has ended, unless stop is called first.
func (p *Pass) OnEnd(end func()) (stop func() bool) { return context.AfterFunc(p.valid, end) }

// Dial connects from the host to the flow's destination.
func (p *Pass) Dial() (net.Conn, error) { return p.dial(p.valid) }

func (p *Pass) dial(ctx context.Context) (net.Conn, error) {
	return (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, p.flow.Protocol+"4", p.flow.Destination.String())
}
