package local

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/config"
)

func TestANodeAlsoListensWherePortForwardConnects(t *testing.T) {
	namespace, err := host.NewNetworkNamespace()
	if err != nil {
		t.Skip("only root can make a network namespace: ", err)
	}
	defer namespace.Close()
	var alone, node listeners
	defer alone.close()
	defer node.close()
	require.NoError(t, host.InNetworkNamespace(namespace, func() error {
		loopback := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}
		_ = netlink.LinkSetUp(loopback)
		_ = netlink.AddrAdd(loopback, &netlink.Addr{IPNet: netlink.NewIPNet(net.IPv4(203, 0, 113, 1))})
		if err := alone.open(config.Config{Listen: "203.0.113.1:7000"}); err != nil {
			return err
		}
		return node.open(config.Config{Listen: "203.0.113.1:8889", Cluster: config.Cluster{Store: "s3://bucket/path", Listen: "203.0.113.1:8890"}})
	}))
	require.Nil(t, alone.forwarded)
	require.Equal(t, "127.0.0.1:8889", node.forwarded.Addr().String())
}
