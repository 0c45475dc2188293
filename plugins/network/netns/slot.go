package netns

import (
	"bytes"
	"crypto/rand"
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
}

// record is how a later helper finds the slot. It is not synced: a slot does not outlive the host.
type record struct {
	Inode uint64 `json:"inode"`
	// Token is the tap's alias. It tells the namespace from a later one that was given its inode.
	Token string `json:"token,omitempty"`
}

// newSlot makes one that leads nowhere until its guest sends a packet.
func newSlot(outside *firewall.Host, uplinks *uplinks) (*slot, error) {
	namespace, err := host.NewNetworkNamespace()
	if err != nil {
		return nil, err
	}
	s := &slot{namespace: namespace, uplinks: uplinks, record: record{Token: rand.Text()}}
	err = s.inside(func(inside *netlink.Handle) (err error) {
		if err = s.addTap(inside); err == nil {
			s.enforcer, err = newEnforcer(outside, namespace, s.addExit)
		}
		return err
	})
	if err != nil {
		namespace.Close()
		return nil, err
	}
	return s, nil
}

func (s *slot) inside(work func(*netlink.Handle) error) error {
	return host.InNetworkNamespace(s.namespace, func() error {
		inside, err := netlink.NewHandle(unix.NETLINK_ROUTE)
		if err != nil {
			return err
		}
		defer inside.Close()
		return work(inside)
	})
}

func (s *slot) addTap(inside *netlink.Handle) error {
	var status unix.Stat_t
	if err := errors.Join(unix.Fstat(int(s.namespace.Fd()), &status), disableIPv6("all")); err != nil {
		return err
	}
	s.Inode = status.Ino
	tap := &netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: tapName}, Mode: netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI}
	if err := inside.LinkAdd(tap); err != nil {
		return fmt.Errorf("making a tap: %w", err)
	}
	return errors.Join(
		// With the tap's one peer, this keeps forged ARP out of the neighbour table, which all namespaces share.
		sysctl("ipv4/conf/"+tapName+"/rp_filter", "1"),
		inside.LinkSetAlias(tap, s.Token),
		inside.LinkSetHardwareAddr(tap, gatewayMAC),
		inside.AddrAdd(tap, &netlink.Addr{IPNet: alone(firewall.Gateway), Peer: alone(firewall.Guest)}),
		inside.LinkSetUp(tap),
		inside.NeighSet(neighbour(tap, firewall.Guest, guestMAC)),
	)
}

// addExit connects the slot to the host. It can be repeated, also after a failure or a crash.
func (s *slot) addExit() error {
	var connected bool
	err := s.inside(func(inside *netlink.Handle) error {
		exit, err := inside.LinkByName(exitName)
		if errors.As(err, new(netlink.LinkNotFoundError)) {
			return nil
		} else if err != nil {
			return err
		}
		routes, err := inside.RouteList(exit, unix.AF_INET)
		if connected = len(routes) > 0; connected || err != nil { // the route comes last
			return err
		}
		return inside.LinkDel(exit)
	})
	if connected || err != nil {
		return err
	}
	uplink, err := s.uplinks.add(s.namespace)
	if err != nil {
		return err
	}
	return s.inside(func(inside *netlink.Handle) error {
		exit, err := inside.LinkByName(exitName)
		if err != nil {
			return err
		}
		// The host has no address on the veth. Any will do as the next hop, since its MAC is given.
		hop := s.uplinks.addresses.Addr()
		err = errors.Join(
			sysctl("ipv4/ip_forward", "1"),
			// Every denial is answered.
			sysctl("ipv4/icmp_ratemask", "0"),
			inside.AddrAdd(exit, &netlink.Addr{IPNet: alone(uplink.address)}),
			inside.LinkSetUp(exit),
			inside.NeighSet(neighbour(exit, hop, uplink.mac)),
		)
		if err != nil {
			return err
		}
		return inside.RouteAdd(&netlink.Route{LinkIndex: exit.Attrs().Index, Gw: hop.AsSlice(), Flags: unix.RTNH_F_ONLINK})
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
	err = s.inside(func(inside *netlink.Handle) error {
		if tap, err := inside.LinkByName(tapName); err != nil || tap.Attrs().Alias != s.Token || !bytes.Equal(tap.Attrs().HardwareAddr, gatewayMAC) {
			return fmt.Errorf("another namespace has its inode: %w", os.ErrNotExist)
		}
		s.enforcer, err = newEnforcer(outside, s.namespace, s.addExit)
		return err
	})
	if err != nil {
		s.namespace.Close()
		return nil, err
	}
	// At once, since the guest may have connections that only wait to be told of their end.
	if err := s.connect(); err != nil {
		s.destroy()
		return nil, err
	}
	return s, nil
}

// destroy leaves the veth to the kernel, which removes those of many namespaces at once.
func (s *slot) destroy() {
	s.close()
	s.namespace.Close()
}
