// Package policy is the language of network policies, and what they mean.
// The daemon checks requests with it, and every network backend decides by it.
package policy

import (
	"net/netip"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
)

// MaxEntries bounds each of a policy's two lists.
const MaxEntries = 1024

// Private are the ranges, of both IP versions, that are not the public
// internet. Only an allowed range that lies within one of them opens it.
var Private = []netip.Prefix{
	netip.MustParsePrefix("0.0.0.0/8"),
	netip.MustParsePrefix("10.0.0.0/8"),
	netip.MustParsePrefix("100.64.0.0/10"),
	netip.MustParsePrefix("127.0.0.0/8"),
	netip.MustParsePrefix("168.63.129.16/32"), // Azure's service for its VMs
	netip.MustParsePrefix("169.254.0.0/16"),
	netip.MustParsePrefix("172.16.0.0/12"),
	netip.MustParsePrefix("192.0.0.0/24"),
	netip.MustParsePrefix("192.168.0.0/16"),
	netip.MustParsePrefix("198.18.0.0/15"),
	netip.MustParsePrefix("224.0.0.0/4"),
	netip.MustParsePrefix("240.0.0.0/4"),
	// All but 2000::/3, and the tunnels within it that carry an IPv4 address.
	netip.MustParsePrefix("::/3"),
	netip.MustParsePrefix("4000::/2"),
	netip.MustParsePrefix("8000::/1"),
	netip.MustParsePrefix("2001::/32"),
	netip.MustParsePrefix("2002::/16"),
}

// Policy says where a guest may go. The zero value is the default: the public
// internet and nothing else.
type Policy struct {
	// Restricted makes Allow the whole list. Otherwise it adds to the default.
	Restricted bool
	// Deny wins over Allow.
	Allow, Deny []Entry
}

// Parse reads a policy. An error is of the class Invalid, and names the entry.
func Parse(restricted bool, allow, deny []string) (*Policy, error) {
	allowed, err := parseList("network.allow", allow)
	if err != nil {
		return nil, err
	}
	denied, err := parseList("network.deny", deny)
	if err != nil {
		return nil, err
	}
	return &Policy{Restricted: restricted, Allow: allowed, Deny: denied}, nil
}

func parseList(field string, texts []string) ([]Entry, error) {
	if len(texts) > MaxEntries {
		return nil, errdefs.Invalid.Errorf("%s: %d entries are given, and the limit is %d", field, len(texts), MaxEntries)
	}
	var entries []Entry
	for _, text := range texts {
		entry, err := ParseEntry(text)
		if err != nil {
			return nil, errdefs.Invalid.Errorf("%s: %w", field, err)
		}
		entries = append(entries, entry)
	}
	return entries, nil
}

// Resolves reports whether the guest may look a name up. A query carries data
// to whoever serves the name, so a restricted guest may ask only for names
// that it may reach, unless it may reach every address anyway.
func (p *Policy) Resolves(name string) bool {
	name, ok := Canonical(name)
	if !ok || slices.ContainsFunc(p.Deny, func(e Entry) bool { return e.Port == 0 && e.hasName(name) }) {
		return false
	}
	return !p.Restricted || slices.ContainsFunc(p.Allow, func(e Entry) bool { return e.hasName(name) || e.Prefix.Bits() == 0 })
}

// Decide reports whether the guest may send to dst, or else why not. The names
// are those that this guest resolved to the address. The port is 0 for ICMP,
// which only entries without a port match.
func (p *Policy) Decide(dst netip.AddrPort, names []string) (allowed bool, reason string) {
	addr := dst.Addr().Unmap().WithZone("")
	if !addr.IsValid() {
		return false, "not an address"
	}
	var known []string
	for _, name := range names {
		if name, ok := Canonical(name); ok {
			known = append(known, name)
		}
	}
	matches := func(e Entry) bool {
		return e.hasPort(dst.Port()) && (e.Prefix.Contains(addr) || slices.ContainsFunc(known, e.hasName))
	}
	if i := slices.IndexFunc(p.Deny, matches); i >= 0 {
		return false, "denied by " + p.Deny[i].String()
	}
	if slices.ContainsFunc(Private, func(private netip.Prefix) bool { return private.Contains(addr) }) {
		if slices.ContainsFunc(p.Allow, func(e Entry) bool { return matches(e) && e.OpensPrivate() }) {
			return true, ""
		}
		return false, "private address"
	}
	if p.Restricted && !slices.ContainsFunc(p.Allow, matches) {
		return false, "not in allow"
	}
	return true, ""
}
