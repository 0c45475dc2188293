// Package firewall is what the backends netns and user share: each link's policy,
// resolver, secrets and denials, and the contract's rules on repeated calls.
// A backend moves the packets, and asks the link's Firewall about each new flow.
package firewall

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/network/internal/intercept"
)

// The protocols that a link carries.
const (
	TCP  = "tcp"
	UDP  = "udp"
	ICMP = "icmp"
)

// Flow is where a guest wants to go. ICMP has port 0.
type Flow struct {
	Protocol    string
	Destination netip.AddrPort
}

var protocols = map[uint8]string{unix.IPPROTO_TCP: TCP, unix.IPPROTO_UDP: UDP, unix.IPPROTO_ICMP: ICMP}

// FlowTo takes the fields of an IPv4 packet. A protocol that links do not carry is named by its number.
func FlowTo(protocol uint8, ip net.IP, port uint16) Flow {
	address, _ := netip.AddrFromSlice(ip.To4())
	return Flow{Protocol: cmp.Or(protocols[protocol], strconv.Itoa(int(protocol))), Destination: netip.AddrPortFrom(address, port)}
}

// Verdict is what to do with a flow.
type Verdict int

// The verdicts. An intercepted connection must go through Pass.Relay, which checks its hosts and gives it secrets.
const (
	Deny Verdict = iota
	Allow
	Intercept
)

// Firewall decides for one link. It denies everything until it has a policy.
type Firewall struct {
	host    *Host
	rules   atomic.Pointer[rules]
	names   nameTable
	denials denialLog
	// open ends when the firewall is closed.
	open  context.Context
	close context.CancelFunc

	mu     sync.Mutex
	passes map[*Pass]struct{}
}

// rules are replaced as a whole.
type rules struct {
	policy *policy.Policy
	// secrets is the part of the request from which proxy was made. Without any, proxy is nil.
	secrets *network.PolicyRequest
	proxy   *intercept.Proxy
	listed  *listedHosts
}

// New returns a firewall without a policy.
func New(host *Host) *Firewall {
	fw := &Firewall{host: host, passes: map[*Pass]struct{}{}}
	fw.open, fw.close = context.WithCancel(context.Background())
	return fw
}

// Close ends all that the firewall serves.
func (fw *Firewall) Close() {
	fw.rules.Store(nil)
	fw.close()
}

// compile keeps the proxy if the secrets have not changed, and with it their connections.
func (fw *Firewall) compile(request *network.PolicyRequest) (*rules, error) {
	given := request.GetPolicy()
	egress, err := policy.Parse(given.GetRestricted(), given.GetAllow(), given.GetDeny())
	if err != nil {
		return nil, err
	}
	if err := checkReachable(egress); err != nil {
		return nil, err
	}
	next := &rules{
		policy: egress, listed: listHosts(egress, request.GetSecrets()),
		secrets: &network.PolicyRequest{Secrets: request.GetSecrets(), Authority: request.GetAuthority()},
	}
	if old := fw.rules.Load(); old != nil && proto.Equal(old.secrets, next.secrets) {
		next.proxy = old.proxy
	} else if len(request.GetSecrets()) > 0 {
		next.proxy, err = intercept.New(request.GetAuthority(), request.GetSecrets())
	}
	return next, err
}

// adopt puts rules in force, and ends the passes that they deny or whose secrets they replace.
func (fw *Firewall) adopt(next *rules) {
	fw.rules.Store(next)
	for _, pass := range fw.held() {
		if !pass.survives(next) {
			pass.Close()
		}
	}
}

// Allows reports whether an open flow may go on, and logs nothing. A connection to
// a web port that was not inspected may be for any site, so no name keeps it open.
func (fw *Firewall) Allows(flow Flow, inspected bool) bool {
	current := fw.rules.Load()
	_, reason := fw.decide(current, flow, inspected)
	return reason == "" && (inspected || !flow.onWebPort() || !needsName(current.policy, flow.Destination))
}

// Admit judges a new flow, and logs a denial. It may have to wait for the host's resolver.
func (fw *Firewall) Admit(flow Flow) Verdict {
	verdict, _ := fw.admit(fw.rules.Load(), flow)
	return verdict
}

// DenyOverLimit logs the denial of a flow that is over the guest's limit.
func (fw *Firewall) DenyOverLimit(flow Flow) { fw.denials.addFlow(flow, nil, "too many connections") }

// admit also returns the proxy, for an intercepted flow that may be to a secret's host.
func (fw *Firewall) admit(current *rules, flow Flow) (Verdict, *intercept.Proxy) {
	names, reason := fw.decide(current, flow, true)
	if reason != "" {
		fw.denials.addFlow(flow, names, reason)
		return Deny, nil
	}
	if flow.Protocol != TCP || flow.Destination.Addr() == Gateway {
		return Allow, nil
	}
	covered := func(name string) bool { return current.proxy.Covers(name, flow.Destination.Port()) }
	if current.proxy != nil && slices.ContainsFunc(names, covered) {
		return Intercept, current.proxy
	}
	if needsInspection(current.policy, flow.Destination) {
		return Intercept, nil
	}
	return Allow, nil
}

// decide returns the names of the flow's address, and why it is denied if it is.
func (fw *Firewall) decide(current *rules, flow Flow, canInspect bool) (names []string, reason string) {
	address := flow.Destination.Addr()
	switch {
	case current == nil:
		return nil, "the link is closed"
	case flow.Protocol != TCP && flow.Protocol != UDP && flow.Protocol != ICMP:
		return nil, "only TCP, UDP and ICMP echo are carried"
	case address == Gateway && (flow.Protocol == ICMP || flow.Destination.Port() == DNSPort):
		return nil, ""
	}
	names = fw.namesOf(current, address)
	// Inspection tells a denied site from the others at its address.
	if canInspect && flow.Protocol == TCP && flow.onWebPort() {
		if open := openNames(current.policy, flow.Destination, names); len(open) > 0 {
			names = open
		}
	}
	reason = refusal(current.policy, flow.Destination, names, fw.host.owns)
	// Clients fall back to TCP, where the host can be read.
	if reason == "" && flow.Protocol == UDP && flow.onWebPort() && needsName(current.policy, flow.Destination) {
		reason = "a name does not open QUIC"
	}
	return names, reason
}

func (fw *Firewall) namesOf(current *rules, address netip.Addr) []string {
	if names := fw.names.of(address); len(names) > 0 {
		return names
	}
	return current.listed.at(fw.open, fw.host, address)
}
