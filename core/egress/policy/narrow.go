package policy

import (
	"slices"

	"github.com/forkd/forkd/core/errdefs"
)

// Lists are a policy as it was given. The zero value is the public internet.
type Lists struct {
	// Allow is the whole list unless it is nil, so an empty one is offline.
	Allow []string `json:"allow,omitzero"`
	Deny  []string `json:"deny,omitzero"`
}

// Parse reads the lists.
func (l Lists) Parse() (*Policy, error) { return Parse(l.Allow != nil, l.Allow, l.Deny) }

// Narrow returns what both policies allow, and the entries of l that reach beyond the bound, which it leaves out.
func (l Lists) Narrow(bound Lists) (narrowed Lists, beyond []string) {
	narrowed = Lists{Allow: bound.Allow, Deny: slices.Concat(bound.Deny, l.Deny)}
	if l.Allow == nil {
		return narrowed, nil
	}
	narrowed.Allow = []string{}
	outer, boundErr := bound.Parse()
	for _, text := range l.Allow {
		if entry, err := ParseEntry(text); err == nil && boundErr == nil && outer.includes(entry) {
			narrowed.Allow = append(narrowed.Allow, text)
		} else {
			beyond = append(beyond, text)
		}
	}
	return narrowed, beyond
}

// CheckWithin refuses a policy that allows more than the bound does.
func (l Lists) CheckWithin(bound Lists) error {
	if _, beyond := l.Narrow(bound); len(beyond) > 0 {
		return errdefs.Forbidden.Errorf("network.allow: %.100q is beyond the tenant's policy, which only the administrator can widen", beyond[0])
	}
	return l.CheckHalf()
}

// CheckHalf refuses a policy that is malformed, or has too many denials to be joined with any other that passes.
func (l Lists) CheckHalf() error {
	if len(l.Deny) > MaxEntries/2 {
		return errdefs.Invalid.Errorf("network.deny: %d entries are given, and a tenant's limit is %d", len(l.Deny), MaxEntries/2)
	}
	_, err := l.Parse()
	return err
}

// includes reports whether the policy's allow list has all that the entry would allow.
func (p *Policy) includes(inner Entry) bool {
	if !p.Restricted && !inner.OpensPrivate() {
		return true
	}
	return slices.ContainsFunc(p.Allow, func(outer Entry) bool {
		switch {
		case !outer.hasPort(inner.Port):
			return false
		case inner.Prefix.IsValid():
			return outer.Prefix.Contains(inner.Prefix.Addr()) && outer.Prefix.Bits() <= inner.Prefix.Bits() && (outer.OpensPrivate() || !inner.OpensPrivate())
		case outer.Prefix.IsValid(): // a name may lead to any public address
			return outer.Prefix.Bits() == 0 && outer.Prefix.Addr().Is4()
		case inner.Wildcard:
			return outer.Wildcard && (outer.Host == inner.Host || outer.hasName(inner.Host))
		}
		return outer.hasName(inner.Host)
	})
}
