package netns

import (
	"bytes"
	"net"
	"net/netip"
	"os"
	"testing"

	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

func TestMain(m *testing.M) { conformance.Main(m, func() { network.Kind.ServeDetached(New) }) }

// requireOwnHost keeps a test from the firewall of the machine that it runs on.
func requireOwnHost(t *testing.T) {
	testenv.RequireVMs(t)
	if os.Geteuid() != 0 {
		t.Skip("the backend needs root")
	}
}

func TestConformance(t *testing.T) {
	requireOwnHost(t)
	conformance.Network(t, conformance.Self(t))
}

// drops follows the rules of the chain "private" for a destination.
func drops(t *testing.T, rules []rule, destination string) bool {
	for _, statements := range rules {
		require.Len(t, statements, 4)
		require.EqualValues(t, destinationOffset, statements[0].(*expr.Payload).Offset)
		require.Equal(t, expr.CmpOpEq, statements[2].(*expr.Cmp).Op)
		if bytes.Equal(net.ParseIP(destination).Mask(statements[1].(*expr.Bitwise).Mask), statements[2].(*expr.Cmp).Data) {
			return statements[3].(*expr.Verdict).Kind == expr.VerdictDrop
		}
	}
	return false
}

func scratchSlot(t *testing.T) (s *slot) {
	requireOwnHost(t)
	namespace, err := host.NewNetworkNamespace()
	require.NoError(t, err)
	t.Cleanup(func() { namespace.Close() })
	require.NoError(t, host.InNetworkNamespace(namespace, func() error {
		uplinks, err := openUplinks("test", "")
		if err == nil {
			defer uplinks.close()
			s, err = newSlot(&firewall.Host{}, uplinks)
		}
		if err == nil {
			err = s.connect()
		}
		return err
	}))
	t.Cleanup(s.destroy)
	return s
}

// It reads the rules back from the kernel, and sends nothing.
func TestSlotDropsLinkLocalAndPrivateRanges(t *testing.T) {
	s := scratchSlot(t)
	loaded := func(allow ...string) (rules []rule) {
		policy, err := policy.Parse(len(allow) > 0, allow, nil)
		require.NoError(t, err)
		require.NoError(t, s.Enforce(policy))
		found, err := s.rules.GetRules(slotTable, privateChain)
		require.NoError(t, err)
		for _, r := range found {
			rules = append(rules, r.Exprs)
		}
		return rules
	}
	for _, rules := range [][]rule{loaded(), loaded("0.0.0.0/0", "name.test", "192.168.1.0/24"), loaded()} {
		for _, closed := range []string{"169.254.169.254", "169.254.0.1", "10.0.0.1", "172.31.0.1", "100.100.100.200", "198.19.0.5"} {
			assert.True(t, drops(t, rules, closed), closed)
		}
		assert.False(t, drops(t, rules, "203.0.113.7"))
		assert.False(t, drops(t, rules, network.GatewayAddress))
	}
	assert.False(t, drops(t, loaded("192.168.1.0/24"), "192.168.1.7"))
	assert.True(t, drops(t, loaded(), "192.168.1.7"))
}

func TestQuotaCountsTheSlotsOwnFlows(t *testing.T) {
	s := scratchSlot(t)
	require.Positive(t, s.quota.limit)
	q := quota{count: s.quota.count, limit: 2}
	track := func(port uint16) {
		require.NoError(t, host.InNetworkNamespace(s.namespace, func() error {
			guest, server := firewall.Guest.AsSlice(), net.IP{203, 0, 113, 7}
			return netlink.ConntrackCreate(netlink.ConntrackTable, unix.AF_INET, &netlink.ConntrackFlow{
				FamilyType: unix.AF_INET, TimeOut: 600,
				Forward: netlink.IPTuple{Protocol: unix.IPPROTO_UDP, SrcIP: guest, DstIP: server, SrcPort: 1, DstPort: port},
				Reverse: netlink.IPTuple{Protocol: unix.IPPROTO_UDP, SrcIP: server, DstIP: guest, SrcPort: port, DstPort: 1},
			})
		}))
	}
	for port := range uint16(3) {
		require.False(t, q.spent())
		track(port + 1)
	}
	require.True(t, q.spent())
}

func TestRangeAvoidsTheHostsRoutes(t *testing.T) {
	route := func(cidr string, protocol netlink.RouteProtocol) netlink.Route {
		_, destination, err := net.ParseCIDR(cidr)
		require.NoError(t, err)
		return netlink.Route{Dst: destination, Protocol: protocol}
	}
	routes := []netlink.Route{{}, route("0.0.0.0/0", 0), route("128.0.0.0/1", 0), route("198.19.0.9/32", routeProtocol)}
	for _, step := range [][2]string{{"198.19.0.0/16", "198.18.0.0/15"}, {"10.213.0.0/16", "10.213.4.0/24"}, {"172.29.0.0/16", "172.16.0.0/12"}, {"100.127.0.0/16", "100.64.0.0/10"}} {
		free, err := freeRange(routes)
		require.NoError(t, err)
		require.Equal(t, netip.MustParsePrefix(step[0]), free)
		routes = append(routes, route(step[1], 0))
	}
	_, err := freeRange(routes)
	require.ErrorContains(t, err, "network.netns.range")

	for _, wrong := range []string{"10.1.0.0", "203.0.113.0/24", "10.0.0.0/8", "10.1.0.0/30", "fd00::/8"} {
		_, err := chooseRange(wrong)
		require.ErrorIs(t, err, errdefs.Invalid, wrong)
	}
}
