package firewall

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/plugin/network"
)

var shared = netip.MustParseAddr("203.0.113.7")

// sharedFirewall's guest has resolved two names to one address.
func sharedFirewall(t *testing.T, allow, deny []string) *Firewall {
	fw := New(&Host{})
	fw.names.add(shared, "a.test")
	fw.names.add(shared, "x.wild.test")
	setPolicy(t, fw, allow, deny)
	return fw
}

func setPolicy(t *testing.T, fw *Firewall, allow, deny []string) {
	next, err := fw.compile(&network.PolicyRequest{Policy: &network.Policy{Restricted: allow != nil, Allow: allow, Deny: deny}})
	require.NoError(t, err)
	fw.adopt(next)
}

func toShared(protocol string, port uint16) Flow {
	return Flow{protocol, netip.AddrPortFrom(shared, port)}
}

func TestOnlyNamesTakeAFlowOffTheFastPath(t *testing.T) {
	for _, c := range []struct {
		allow, deny []string
		flow        Flow
		want        Verdict
	}{
		{nil, nil, toShared(TCP, 443), Allow},
		{nil, nil, toShared(UDP, 443), Allow},
		{nil, []string{"198.51.100.0/24", "b.test:80"}, toShared(TCP, 443), Allow},
		{nil, []string{"b.test"}, toShared(TCP, 443), Intercept},
		{nil, []string{"a.test"}, toShared(TCP, 443), Intercept},
		{nil, []string{"a.test"}, toShared(TCP, 22), Deny},
		{nil, []string{"*.test"}, toShared(TCP, 443), Deny},
		{[]string{"a.test", "203.0.113.0/24"}, nil, toShared(TCP, 443), Allow},
		{[]string{"a.test", "203.0.113.0/24:80"}, nil, toShared(TCP, 443), Intercept},
		{[]string{"a.test"}, nil, toShared(TCP, 8443), Intercept},
		{[]string{"a.test"}, nil, toShared(UDP, 123), Allow},
		{[]string{"a.test"}, nil, toShared(UDP, 443), Deny},
		{[]string{"a.test"}, nil, Flow{TCP, netip.AddrPortFrom(Gateway, DNSPort)}, Allow},
	} {
		assert.Equal(t, c.want, sharedFirewall(t, c.allow, c.deny).Admit(c.flow), "%+v", c)
	}
}

func TestWhichSitesAConnectionMayAskFor(t *testing.T) {
	for _, c := range []struct {
		allow, deny  []string
		name, reason string
	}{
		{[]string{"a.test:443"}, nil, "A.test.", ""},
		{[]string{"a.test:443", "x.wild.test:80"}, nil, "x.wild.test", "not in allow"},
		{[]string{"a.test"}, nil, "203.0.113.7", "not in allow"},
		{[]string{"a.test"}, nil, "", "the request names no host"},
		{[]string{"a.test"}, nil, "b.test/a.test", "the request names no host"},
		{[]string{"a.test", "far.test"}, nil, "far.test", "not an address of that name"},
		{[]string{"*.wild.test"}, nil, "x.wild.test", ""},
		{[]string{"*.wild.test"}, nil, "wild.test", "not in allow"},
		{[]string{"*.test"}, []string{"b.test"}, "b.test", "denied by b.test"},
		{nil, []string{"b.test"}, "b.test", "denied by b.test"},
		{nil, []string{"a.test"}, "a.test", "denied by a.test"},
		{nil, []string{"a.test"}, "x.wild.test", ""},
		{nil, []string{"b.test"}, "", ""},
	} {
		fw := sharedFirewall(t, c.allow, c.deny)
		assert.Equal(t, c.reason == "", fw.Open(toShared(TCP, 443)).permit(c.name), "%+v", c)
		reason := ""
		for _, denial := range fw.denials.list().GetDenials() {
			reason += denial.GetReason()
		}
		assert.Equal(t, c.reason, reason, "%+v", c)
	}
}

func TestANewPolicyJudgesTheSitesOfOpenConnections(t *testing.T) {
	fw := sharedFirewall(t, nil, nil)
	unread, ssh := fw.Open(toShared(TCP, 443)), fw.Open(toShared(TCP, 22))
	setPolicy(t, fw, nil, []string{"b.test"})
	require.ElementsMatch(t, []*Pass{unread, ssh}, fw.held())
	setPolicy(t, fw, []string{"*.test"}, nil)
	kept, ended := fw.Open(toShared(TCP, 443)), fw.Open(toShared(TCP, 443))
	require.True(t, kept.permit("a.test") && ended.permit("x.wild.test"))
	setPolicy(t, fw, []string{"a.test"}, nil)
	require.ElementsMatch(t, []*Pass{ssh, kept}, fw.held())
	require.False(t, kept.permit("x.wild.test"))
}
