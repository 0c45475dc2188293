package firewall

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/network"
)

// No test here sends a packet.

func TestRefusal(t *testing.T) {
	isHost := func(address netip.Addr) bool {
		return address.String() == "203.0.113.1" || address.String() == "192.168.1.1"
	}
	for _, c := range []struct {
		allow, deny         []string
		destination, reason string
	}{
		{nil, nil, "203.0.113.7:443", ""},
		{nil, nil, "169.254.169.254:80", "private address"},
		{[]string{"0.0.0.0/0", "name.test"}, nil, "169.254.169.254:80", "private address"},
		{[]string{"169.254.7.0/24"}, nil, "169.254.169.254:80", "private address"},
		{[]string{"169.254.7.0/24"}, nil, "169.254.7.7:80", ""},
		{nil, nil, "127.0.0.1:8889", "private address"},
		{[]string{"10.0.0.0/8"}, nil, "10.42.0.1:443", "no route"},
		{[]string{"240.0.0.0/4"}, nil, "255.255.255.255:7", "no route"},
		{nil, nil, "[2001:db8::7]:443", "no route"},

		{nil, nil, "203.0.113.1:22", "the host's own address"},
		{[]string{"name.test", "203.0.113.0/24", "203.0.113.1:80"}, nil, "203.0.113.1:22", "the host's own address"},
		{[]string{"203.0.113.1:22"}, nil, "203.0.113.1:22", ""},
		{[]string{"192.168.1.0/24"}, nil, "192.168.1.1:22", ""},

		{nil, nil, "203.0.113.7:53", ""},
		{nil, []string{"other.test"}, "203.0.113.7:53", "another resolver"},
		{[]string{"name.test", "0.0.0.0/0"}, nil, "203.0.113.7:53", "another resolver"},
		{[]string{"name.test:53"}, nil, "203.0.113.7:53", ""},
	} {
		egress, err := policy.Parse(c.allow != nil, c.allow, c.deny)
		require.NoError(t, err)
		assert.Equal(t, c.reason, refusal(egress, netip.MustParseAddrPort(c.destination), []string{"name.test"}, isHost), "%+v", c)
	}
}

func bound(t *testing.T, fw *Firewall, allow ...string) {
	next, err := fw.compile(&network.PolicyRequest{Policy: &network.Policy{Restricted: true, Allow: allow}})
	require.NoError(t, err)
	fw.adopt(next)
}

func tcpTo(port uint16) Flow {
	return Flow{TCP, netip.AddrPortFrom(netip.MustParseAddr("192.168.77.7"), port)}
}

func TestFirewallIsClosedWithoutAPolicy(t *testing.T) {
	fw := New(&Host{})
	require.Equal(t, Deny, fw.Admit(tcpTo(1)))
	require.Equal(t, Deny, fw.Admit(Flow{UDP, netip.AddrPortFrom(Gateway, DNSPort)}))
	bound(t, fw, "192.168.77.7")
	require.Equal(t, Allow, fw.Admit(tcpTo(1)))
	require.Equal(t, Deny, fw.Admit(Flow{"47", tcpTo(0).Destination}))
	fw.Close()
	require.Equal(t, Deny, fw.Admit(tcpTo(1)))
}

func TestWhatCannotBeReachedCannotBeAllowed(t *testing.T) {
	for _, entry := range []string{"::/0", "[2001:db8::7]:443", "127.0.0.1:8889", "10.42.0.1", "224.0.0.251"} {
		_, err := New(&Host{}).compile(&network.PolicyRequest{Policy: &network.Policy{Allow: []string{entry}}})
		require.ErrorIs(t, err, errdefs.Unsupported)
		require.ErrorContains(t, err, entry)
		_, err = New(&Host{}).compile(&network.PolicyRequest{Policy: &network.Policy{Deny: []string{entry}}})
		require.NoError(t, err)
	}
}

func TestPassesAreBoundedAndEndWithTheirPermission(t *testing.T) {
	fw := New(&Host{})
	bound(t, fw, "192.168.77.7")
	kept := fw.Open(tcpTo(1))
	for range MaxPasses - 1 {
		require.NotNil(t, fw.Open(tcpTo(2)))
	}
	require.Nil(t, fw.Open(tcpTo(1)))
	require.Equal(t, "too many connections", fw.denials.list().GetDenials()[0].GetReason())
	bound(t, fw, "192.168.77.7:1")
	require.Equal(t, []*Pass{kept}, fw.held())
	fw.Close()
	require.Error(t, kept.valid.Err())
}

func TestDenialsAreCountedAndBounded(t *testing.T) {
	fw := New(&Host{})
	bound(t, fw)
	for port := range uint16(2 * maxDenials) {
		fw.Admit(tcpTo(port + 2))
		fw.Admit(tcpTo(1))
	}
	denials := fw.denials.list().GetDenials()
	require.Len(t, denials, maxDenials)
	last := denials[maxDenials-1]
	require.Equal(t, []any{"192.168.77.7:1", int64(2 * maxDenials)}, []any{last.GetDestination(), last.GetCount()})
}

func TestAnOddNameIsDeniedAndLoggedAsText(t *testing.T) {
	fw := New(&Host{})
	bound(t, fw, "*.test")
	name, _, err := dns.UnpackDomainName([]byte("\x04\x1b[2J\x04test\x00"), 0)
	require.NoError(t, err)
	code, _ := fw.resolve(dns.Question{Name: name, Qtype: dns.TypeA, Qclass: dns.ClassINET})
	require.Equal(t, dns.RcodeNameError, code)
	require.Equal(t, `\027[2j.test`, fw.denials.list().GetDenials()[0].GetName())
}

func TestNamesAreBounded(t *testing.T) {
	var names nameTable
	busy := netip.MustParseAddr("203.0.113.7")
	for i, address := 0, netip.MustParseAddr("198.18.0.0"); i < 3*maxAddresses; i, address = i+1, address.Next() {
		names.add(address, "once.test")
		names.add(busy, fmt.Sprint(i, ".test"))
	}
	require.LessOrEqual(t, len(names.recent)+len(names.older), maxAddresses)
	require.Len(t, names.of(busy), maxNamesOfAddress)
	require.Equal(t, fmt.Sprint(3*maxAddresses-1, ".test"), names.of(busy)[maxNamesOfAddress-1])
}

func TestResolvers(t *testing.T) {
	file := filepath.Join(t.TempDir(), "resolv.conf")
	require.NoError(t, os.WriteFile(file, []byte("# stub\nnameserver 127.0.0.53\nnameserver ::1\noptions edns0\n"), 0o600))
	resolvers, err := (&Host{resolvConf: file}).resolvers()
	require.NoError(t, err)
	require.Equal(t, []string{"127.0.0.53:53", "[::1]:53"}, resolvers)

	host, err := NewHost("192.0.2.53,192.0.2.54:5353")
	require.NoError(t, err)
	require.Equal(t, []string{"192.0.2.53:53", "192.0.2.54:5353"}, host.configured)

	host, err = NewHost("none")
	require.NoError(t, err)
	_, err = host.resolvers()
	require.Error(t, err)

	_, err = NewHost("resolver.test")
	require.ErrorIs(t, err, errdefs.Invalid)
}
