package firewall

import (
	"net/netip"
	"slices"

	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/network"
)

// DNSPort is where the gateway resolves names.
const DNSPort = 53

// The two ends of every link.
var (
	Guest   = netip.MustParseAddr(network.GuestAddress)
	Gateway = netip.MustParseAddr(network.GatewayAddress)
)

// unroutable are the ranges that no policy opens. Sent on from the host, some would mean the host itself.
var unroutable = []netip.Prefix{
	netip.MustParsePrefix(network.Subnet),
	netip.MustParsePrefix("0.0.0.0/8"),
	netip.MustParsePrefix("127.0.0.0/8"),
	netip.MustParsePrefix("224.0.0.0/4"),
	netip.MustParsePrefix("255.255.255.255/32"),
	netip.MustParsePrefix("::/0"),
}

// checkReachable refuses a permission that could only be ignored.
func checkReachable(egress *policy.Policy) error {
	for _, entry := range egress.Allow {
		for _, closed := range unroutable {
			if entry.Prefix.Bits() >= closed.Bits() && closed.Contains(entry.Prefix.Addr()) {
				return errdefs.Unsupported.Errorf("network.allow: the entry %q cannot be honoured, because a guest has no route to %s", entry, closed)
			}
		}
	}
	return nil
}

// refusal says why a destination is denied, or nothing. It adds to the policy's
// own decision what only a backend knows.
func refusal(egress *policy.Policy, destination netip.AddrPort, names []string, isHost func(netip.Addr) bool) string {
	if allowed, reason := egress.Decide(destination, names); !allowed {
		return reason
	}
	address, port := destination.Addr(), destination.Port()
	holds := func(prefix netip.Prefix) bool { return prefix.Contains(address) }
	opens := func(e policy.Entry) bool {
		return holds(e.Prefix) && (e.Port == 0 || e.Port == port) && (e.Prefix.IsSingleIP() || e.OpensPrivate())
	}
	opensDNS := func(e policy.Entry) bool {
		return e.Port == DNSPort && (holds(e.Prefix) || slices.ContainsFunc(names, func(name string) bool { return e.Covers(name, port) }))
	}
	filtersNames := egress.Restricted || slices.ContainsFunc(egress.Deny, func(e policy.Entry) bool { return e.Host != "" })
	switch {
	case slices.ContainsFunc(unroutable, holds):
		return "no route"
	case port == DNSPort && filtersNames && !slices.ContainsFunc(egress.Allow, opensDNS):
		return "another resolver"
	case !slices.ContainsFunc(egress.Allow, opens) && isHost(address):
		return "the host's own address"
	}
	return ""
}
