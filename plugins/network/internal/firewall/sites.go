package firewall

import (
	"net/netip"
	"slices"

	"github.com/forkd/forkd/core/egress/policy"
)

// One address may serve many sites. This file decides which of them a connection may ask for.

const maxAskedHosts = 16

// onWebPort reports whether the flow is taken to be HTTP, TLS or QUIC even if it cannot be read.
func (f Flow) onWebPort() bool { return f.Destination.Port() == 80 || f.Destination.Port() == 443 }

// needsName reports whether only a name can open a destination.
func needsName(egress *policy.Policy, destination netip.AddrPort) bool {
	allowed, _ := egress.Decide(destination, nil)
	return !allowed
}

// needsInspection reports whether the policy treats the sites at a destination differently.
func needsInspection(egress *policy.Policy, destination netip.AddrPort) bool {
	return needsName(egress, destination) || slices.ContainsFunc(egress.Deny, func(e policy.Entry) bool {
		return e.Host != "" && (e.Port == 0 || e.Port == destination.Port())
	})
}

// siteRefusal says why the policy refuses a host at a destination, or nothing.
func siteRefusal(egress *policy.Policy, destination netip.AddrPort, name string) string {
	_, reason := egress.Decide(destination, []string{name})
	if reason != "" && name == "" {
		return "the request names no host"
	}
	return reason
}

func openNames(egress *policy.Policy, destination netip.AddrPort, names []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return siteRefusal(egress, destination, name) != "" })
}

// permit judges a host that the guest asks for, and logs a denial.
func (p *Pass) permit(asked string) bool {
	name, _ := policy.Canonical(asked)
	// Noted first, so that a policy which comes meanwhile judges it too.
	known := p.note(name)
	current := p.firewall.rules.Load()
	if current == nil {
		return false
	}
	reason := siteRefusal(current.policy, p.flow.Destination, name)
	// A server answers for a name that it does not have with some other site.
	if reason == "" && !known && needsName(current.policy, p.flow.Destination) && !p.leadsHere(current, name) {
		reason = "not an address of that name"
	}
	if reason != "" {
		p.firewall.denials.addFlow(p.flow, []string{name}, reason)
	}
	return reason == ""
}

// note reports whether the connection has asked for the name before.
func (p *Pass) note(name string) (known bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if known = slices.Contains(p.asked, name); !known {
		p.asked = append(p.asked[max(0, len(p.asked)+1-maxAskedHosts):], name)
	}
	return known
}

func (p *Pass) leadsHere(current *rules, name string) bool {
	address := p.flow.Destination.Addr()
	return slices.Contains(p.firewall.namesOf(current, address), name) ||
		len(resolveAll(p.valid, p.firewall.host, []string{name})[address]) > 0
}

// defaultHost is the name that opened the connection, if it took one.
func (p *Pass) defaultHost() string {
	if current := p.firewall.rules.Load(); current != nil && needsName(current.policy, p.flow.Destination) {
		if open := openNames(current.policy, p.flow.Destination, p.firewall.namesOf(current, p.flow.Destination.Addr())); len(open) > 0 {
			return open[len(open)-1]
		}
	}
	return ""
}

// survives reports whether the flow may go on under rules that have just come into force.
func (p *Pass) survives(next *rules) bool {
	if proxy := p.proxy.Load(); proxy != nil && proxy != next.proxy || !p.firewall.Allows(p.flow, p.inspected.Load()) {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return !slices.ContainsFunc(p.asked, func(name string) bool { return siteRefusal(next.policy, p.flow.Destination, name) != "" })
}
