package agent

import (
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Every guest has the same NIC and address. Each has a link of its own, so they never meet.
const (
	nicName      = "eth0"
	guestAddress = "10.42.0.2/24"
	gateway      = "10.42.0.1"
)

func configureNetwork() error {
	loopback, err := netlink.LinkByName("lo")
	if err == nil {
		err = netlink.LinkSetUp(loopback)
	}
	if err != nil {
		return fmt.Errorf("bringing up lo: %w", err)
	}
	nic, err := netlink.LinkByName(nicName)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return nil // a machine without a NIC, such as the lab
	} else if err != nil {
		return err
	}
	// Router solicitations would keep waking an idle guest. The file is absent without IPv6.
	_ = os.WriteFile("/proc/sys/net/ipv6/conf/"+nicName+"/disable_ipv6", []byte("1"), 0)
	address, err := netlink.ParseAddr(guestAddress)
	if err == nil {
		err = errors.Join(netlink.AddrAdd(nic, address), netlink.LinkSetUp(nic))
	}
	if err != nil {
		return fmt.Errorf("configuring %s: %w", nicName, err)
	}
	return nil
}

func setDefaultRoute(present bool) error {
	route := &netlink.Route{Gw: net.ParseIP(gateway)}
	if present {
		return netlink.RouteReplace(route)
	}
	if err := netlink.RouteDel(route); !errors.Is(err, unix.ESRCH) {
		return err
	}
	return nil
}
