package policy

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestNarrowedPolicyAllowsOnlyWhatBothDo(t *testing.T) {
	entries := rapid.SampledFrom([]string{
		"a.test", "a.test:80", "*.test", "*.a.test", "b.a.test", "0.0.0.0/0", "0.0.0.0/0:80", "::/0", "8.0.0.0/5",
		"10.0.0.0/8", "10.1.0.0/16", "10.1.0.1:80", "198.51.100.0/24", "198.51.100.1",
	})
	lists := rapid.Custom(func(r *rapid.T) (l Lists) {
		if rapid.Bool().Draw(r, "restricted") {
			l.Allow = append([]string{}, rapid.SliceOfN(entries, 0, 3).Draw(r, "allow")...)
		}
		l.Deny = rapid.SliceOfN(entries, 0, 1).Draw(r, "deny")
		return l
	})
	rapid.Check(t, func(r *rapid.T) {
		own, bound := lists.Draw(r, "own"), lists.Draw(r, "bound")
		narrowed, beyond := own.Narrow(bound)
		for _, target := range []string{"10.1.0.1:80", "10.1.0.1:81", "10.2.0.1:80", "198.51.100.1:80", "203.0.113.1:81"} {
			for _, name := range []string{"", "a.test", "b.a.test", "c.test"} {
				allows := func(l Lists) bool {
					policy, err := l.Parse()
					require.NoError(r, err)
					allowed, _ := policy.Decide(netip.MustParseAddrPort(target), []string{name})
					return allowed
				}
				require.False(r, allows(narrowed) && !allows(bound), "%s as %q", target, name)
				if own.Allow != nil && len(beyond) == 0 {
					require.Equal(r, allows(own) && allows(bound), allows(narrowed), "%s as %q", target, name)
				}
			}
		}
	})
}
