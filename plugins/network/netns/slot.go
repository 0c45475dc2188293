package netns

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

const (
	tapName    = "tap0"
	exitName   = "exit0"
	recordName = "slot.json"
)

var (
	gatewayMAC, _ = net.ParseMAC(network.GatewayMAC)
	guestMAC, _   = net.ParseMAC(network.GuestMAC)
)

// slot is one guest's namespace.
type slot struct {
	record
	*enforcer
	namespace *os.File
	uplinks   *uplinks
	// age orders the slots of one helper, the oldest first.
	age uint64
}

// record is how a later helper finds the slot. It is not synced: a slot does not outlive the host.
type record struct {
	Inode  uint64 `json:"inode"`
	Uplink uplink `json:"uplink"`
}

func newSlot(outside *firewall.Host, uplinks *uplinks) (*slot, error) {
	namespace, err := host.NewNetworkNamespace()
	if err != nil {
		return nil, err
	}
	s := &slot{namespace: namespace, uplinks: uplinks}
	if err = s.furnish(); err == nil {
		s.enforcer, err = newEnforcer(outside, namespace)
	}
	if err != nil {
		namespace.Close()
		return nil, err
	}
	return s, nil
}

func (s *slot) furnish() (err error) {
	var status unix.Stat_t
	if err := unix.Fstat(int(s.namespace.Fd()), &status); err != nil {
		return err
	}
	s.Inode = status.Ino
	if s.Uplink, err = s.uplinks.add(s.namespace); err != nil {
		return err
	}
	return host.InNetworkNamespace(s.namespace, func() error {
		inside, err := netlink.NewHandle(unix.NETLINK_ROUTE)
		if err != nil {
			return err
		}
		defer inside.Close()
		if err := inside.LinkAdd(&netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: tapName}, Mode: netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI}); err != nil {
			return fmt.Errorf("making a tap: %w", err)
		}
		tap, tapErr := inside.LinkByName(tapName)
		exit, exitErr := inside.LinkByName(exitName)
		if err := errors.Join(tapErr, exitErr); err != nil {
			return err
		}
		// The host has no address on the veth. Any will do as the next hop, since its MAC is given.
		hop := s.uplinks.addresses.Addr()
		return errors.Join(
			disableIPv6("all"),
			sysctl("ipv4/ip_forward", "1"),
			// With the tap's one peer, this keeps forged ARP out of the neighbour table, which all namespaces share.
			sysctl("ipv4/conf/"+tapName+"/rp_filter", "1"),
			// Every denial is answered.
			sysctl("ipv4/icmp_ratemask", "0"),
			inside.LinkSetHardwareAddr(tap, gatewayMAC),
			inside.AddrAdd(tap, &netlink.Addr{IPNet: alone(firewall.Gateway), Peer: alone(firewall.Guest)}),
			inside.AddrAdd(exit, &netlink.Addr{IPNet: alone(s.Uplink.Address)}),
			inside.LinkSetUp(tap),
			inside.LinkSetUp(exit),
			inside.NeighSet(neighbour(tap, firewall.Guest, guestMAC)),
			inside.NeighSet(neighbour(exit, hop, s.Uplink.MAC)),
			inside.RouteAdd(&netlink.Route{LinkIndex: exit.Attrs().Index, Gw: hop.AsSlice(), Flags: unix.RTNH_F_ONLINK}),
		)
	})
}

func alone(address netip.Addr) *net.IPNet { return netlink.NewIPNet(address.AsSlice()) }

// neighbour makes a permanent entry. The kernel keeps only about a thousand others, for all namespaces together.
func neighbour(device netlink.Link, address netip.Addr, mac net.HardwareAddr) *netlink.Neigh {
	return &netlink.Neigh{LinkIndex: device.Attrs().Index, IP: address.AsSlice(), HardwareAddr: mac, State: netlink.NUD_PERMANENT}
}

// sysctl sets a value in the calling thread's network namespace.
func sysctl(name, value string) error { return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) }

func disableIPv6(device string) error {
	if err := sysctl("ipv6/conf/"+device+"/disable_ipv6", "1"); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

// adoptSlot finds the namespace through the VMM that runs in it.
func adoptSlot(outside *firewall.Host, uplinks *uplinks, dir string) (*slot, error) {
	s := &slot{uplinks: uplinks}
	if err := fsutil.ReadJSON(filepath.Join(dir, recordName), &s.record); err != nil {
		return nil, err
	}
	processes, err := fsutil.Names("/proc")
	if err != nil {
		return nil, err
	}
	for _, name := range processes {
		if pid, err := strconv.Atoi(name); err == nil && s.namespace == nil {
			s.namespace, _ = host.OpenNetworkNamespace(pid, s.Inode)
		}
	}
	if s.namespace == nil {
		return nil, fmt.Errorf("no process runs in it: %w", os.ErrNotExist)
	}
	// An inode is given out again, but only after the namespace has gone, and its veth with it.
	if err = uplinks.find(s.Uplink); err == nil {
		s.enforcer, err = newEnforcer(outside, s.namespace)
	}
	if err != nil {
		s.namespace.Close()
		return nil, err
	}
	return s, nil
}

// reset makes the slot as good as new, for another guest.
func (s *slot) reset(outside *firewall.Host) error {
	s.close()
	if err := s.uplinks.find(s.Uplink); err != nil {
		return err
	}
	fresh, err := newEnforcer(outside, s.namespace)
	if err == nil {
		s.enforcer = fresh
	}
	return err
}

// destroy leaves the veth to the kernel, which removes those of many namespaces at once.
func (s *slot) destroy() {
	s.close()
	s.namespace.Close()
}
