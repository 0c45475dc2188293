package policy

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

func mustParse(t *testing.T, restricted bool, allow, deny []string) *Policy {
	t.Helper()
	policy, err := Parse(restricted, allow, deny)
	require.NoError(t, err)
	return policy
}

func TestEntriesAreNormalised(t *testing.T) {
	for text, want := range map[string]string{
		"Example.COM.": "example.com", "*.Example.com.:443": "*.example.com:443", "bücher.example": "xn--bcher-kva.example",
		"_dmarc.r3---sn.example": "_dmarc.r3---sn.example", "1e100.net": "1e100.net", "10.0.0.1.example": "10.0.0.1.example",
		"203.0.113.7/32": "203.0.113.7", "203.0.113.7:53": "203.0.113.7:53", "10.0.0.0/8:5432": "10.0.0.0/8:5432",
		"::ffff:10.0.0.1": "10.0.0.1", "::ffff:a00:0/104": "10.0.0.0/8", "[::ffff:10.0.0.1]:80": "10.0.0.1:80",
		"2001:DB8::1": "2001:db8::1", "[2001:db8::1]:443": "[2001:db8::1]:443", "[2001:db8::/32]:443": "2001:db8::/32:443",
	} {
		entry, err := ParseEntry(text)
		require.NoError(t, err)
		assert.Equal(t, want, entry.String(), text)
	}
}

func TestMalformedEntriesAreNamed(t *testing.T) {
	for cause, texts := range map[string][]string{
		"is a URL":       {"https://example.com", "http://example.com:80/a"},
		"has a port":     {"a.example:", "a.example:0", "a.example:65536", "a.example:https", "a.example:080", "a.example:+80", "a.example:80-90"},
		"not an address": {"010.0.0.1", "10.1", "167772161", "0xa.0.0.1", "0x7f000001", "256.0.0.1/8", "10.0.0.1.", "fe80::1%eth0", "10.0.0.*.1", "[a.example]"},
		"prefix length":  {"10.0.0.0/33", "10.0.0.0/", "10.0.0.0/08", "10.0.0.0/-1", "example.com/simple"},
		"bits set":       {"10.0.0.1/8", "::ffff:0:0/90"},
		`has a "*"`:      {"*", "a.*.example", "*example.com", "*.*.example", "10.0.0.*"},
		"names no host":  {"", ":443", "*."},
		"not a host name": {
			" a.example", "a.example\n", "a..example", ".example", "a.example..", "-a.example", "user@a.example", "a.example,b.example",
			"１０.０.０.１", "xn--0.example", strings.Repeat("a", 64) + ".example",
		},
	} {
		for _, text := range texts {
			_, err := Parse(true, []string{"fine.example"}, []string{text})
			require.ErrorIs(t, err, errdefs.Invalid, text)
			assert.ErrorContains(t, err, fmt.Sprintf("network.deny: the entry %q", text))
			assert.ErrorContains(t, err, cause)
		}
	}
	_, err := Parse(true, slices.Repeat([]string{"a.example"}, MaxEntries+1), nil)
	assert.ErrorContains(t, err, "network.allow: 1025 entries are given, and the limit is 1024")
}

func TestResolves(t *testing.T) {
	listed := mustParse(t, true, []string{"a.example:443", "*.b.example", "203.0.113.0/24"}, []string{"bad.b.example", "web.b.example:22"})
	for name, want := range map[string]bool{
		"A.Example.": true, "x.y.b.example": true, "web.b.example": true,
		"b.example": false, "x.a.example": false, "notb.example": false, "BAD.b.example.": false, `x\.b.example`: false, "": false,
	} {
		assert.Equal(t, want, listed.Resolves(name), name)
	}
	assert.True(t, mustParse(t, false, nil, nil).Resolves("a.example"))
	assert.True(t, mustParse(t, true, []string{"0.0.0.0/0:443"}, nil).Resolves("a.example"))
	assert.False(t, mustParse(t, true, nil, nil).Resolves("a.example"))
}

func TestDecide(t *testing.T) {
	open := mustParse(t, false, nil, []string{"198.51.100.0/24", "a.example:22"})
	listed := mustParse(t, true, []string{"a.example:443", "*.b.example", "10.1.0.0/16:5432", "8.0.0.0/6"}, []string{"10.1.2.3"})
	for _, c := range []struct {
		policy            *Policy
		dst, name, reason string
	}{
		{open, "203.0.113.1:0", "", ""},
		{open, "203.0.113.1:443", "a.example", ""},
		{open, "203.0.113.1:22", "A.example.", "denied by a.example:22"},
		{open, "[::ffff:198.51.100.1]:80", "", "denied by 198.51.100.0/24"},
		{open, "169.254.169.254:80", "", "private address"},
		{open, "[::ffff:169.254.169.254]:80", "", "private address"},
		{open, "[64:ff9b::a9fe:a9fe]:80", "", "private address"},
		{open, "[fe80::1%eth0]:80", "", "private address"},
		{open, "[fd00:ec2::254]:80", "", "private address"},
		{listed, "203.0.113.1:443", "a.example", ""},
		{listed, "203.0.113.1:443", "", "not in allow"},
		{listed, "203.0.113.1:80", "a.example", "not in allow"},
		{listed, "203.0.113.1:0", "a.example", "not in allow"},
		{listed, "203.0.113.1:0", "x.b.example", ""},
		{listed, "10.1.0.1:5432", "", ""},
		{listed, "10.1.0.1:443", "a.example", "private address"},
		{listed, "10.1.2.3:5432", "", "denied by 10.1.2.3"},
		{listed, "9.0.0.1:80", "", ""},
		{listed, "10.0.0.1:80", "", "private address"},
	} {
		allowed, reason := c.policy.Decide(netip.MustParseAddrPort(c.dst), []string{c.name})
		assert.Equal(t, c.reason, reason, c)
		assert.Equal(t, c.reason == "", allowed, c)
	}
}

// A small world, so that entries and destinations often meet.
var (
	someNames = []string{"example", "a.example", "b.a.example", "ba.example"}
	someAddrs = []string{"10.0.0.1", "10.9.0.1", "11.0.0.1", "127.0.0.1", "169.254.169.254", "192.168.1.1", "203.0.113.1", "fe80::1", "2001:db8::1"}
	somePorts = []uint16{0, 0, 53, 443}
)

func pick[T any](random *rand.Rand, from []T) T { return from[random.IntN(len(from))] }

func randomList(random *rand.Rand) (list []string) {
	for range random.IntN(4) {
		entry := Entry{Host: pick(random, someNames), Wildcard: random.IntN(2) == 0}
		if addr := netip.MustParseAddr(pick(random, someAddrs)); random.IntN(2) == 0 {
			entry = Entry{Prefix: netip.PrefixFrom(addr, random.IntN(33)).Masked()}
		}
		entry.Port = pick(random, somePorts)
		list = append(list, entry.String())
	}
	return list
}

func TestPropertiesOfDecisions(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 0))
	opened := 0
	for range 10000 {
		allow, deny, more := randomList(random), randomList(random), randomList(random)
		addr, names := netip.MustParseAddr(pick(random, someAddrs)), []string{pick(random, someNames)}
		dst := netip.AddrPortFrom(addr, pick(random, somePorts))
		allows := func(allow, deny, names []string) bool {
			allowed, _ := mustParse(t, true, allow, deny).Decide(dst, names)
			return allowed
		}
		about, allowed := fmt.Sprint(allow, deny, more, dst, names), allows(allow, deny, names)
		require.False(t, allows(allow, allow, names), "deny wins: %s", about)
		require.False(t, allows(nil, deny, names), "an empty list is offline: %s", about)
		require.True(t, !allowed || allows(slices.Concat(more, allow), deny, names), "allowing closes nothing: %s", about)
		require.True(t, allowed || !allows(allow, slices.Concat(more, deny), names), "denying opens nothing: %s", about)
		if allowed && (addr.IsPrivate() || !addr.IsGlobalUnicast()) {
			opened++
			require.True(t, allows(allow, deny, nil), "no name opens a private address: %s", about)
			require.False(t, allows([]string{"0.0.0.0/0", "::/0", "0.0.0.0/1", "128.0.0.0/1"}, nil, names), about)
		}
		mapped, _ := mustParse(t, true, allow, deny).Decide(netip.AddrPortFrom(netip.AddrFrom16(addr.As16()), dst.Port()), names)
		require.Equal(t, allowed, mapped, about)
	}
	assert.Greater(t, opened, 100)
}

func TestWhatParsesReadsBack(t *testing.T) {
	random := rand.New(rand.NewPCG(6, 0))
	parts := []string{"a", "É", "0", "10", "0x1", ".", ".", "。", ":", "::", "/", "*.", "[", "]", "-", "%", "ffff", "10.0.0.0", "8", "xn--", "\xff"}
	parsed := 0
	for range 50000 {
		var text strings.Builder
		for range random.IntN(7) {
			text.WriteString(pick(random, parts))
		}
		if entry, err := ParseEntry(text.String()); err == nil {
			parsed++
			again, err := ParseEntry(entry.String())
			require.NoError(t, err, text.String())
			require.Equal(t, entry, again, text.String())
			require.NotEqual(t, entry.Prefix.IsValid(), entry.Host != "", text.String())
		}
	}
	assert.Greater(t, parsed, 1000)
}
