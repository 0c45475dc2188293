package netns

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/network"
)

// routeProtocol marks the routes to slots, whichever daemon made them.
const routeProtocol netlink.RouteProtocol = 107

// ranges are tried in order. The first two are set aside for benchmarks, so few networks use them.
var ranges = []netip.Prefix{
	netip.MustParsePrefix("198.19.0.0/16"),
	netip.MustParsePrefix("198.18.0.0/16"),
	netip.MustParsePrefix("10.213.0.0/16"),
	netip.MustParsePrefix("172.29.0.0/16"),
	netip.MustParsePrefix("100.127.0.0/16"),
}

// exitMAC is that of every veth's end in a slot.
var exitMAC = net.HardwareAddr{6, 0, 0, 0, 0, 3}

type owner string

func ownerOf(stateDir string) owner {
	sum := sha256.Sum256([]byte(stateDir))
	return owner(fmt.Sprintf("%x", sum[:3]))
}

// devicePrefix starts the name of every slot's veth on the host, whichever daemon made it.
const devicePrefix = "forkd"

// devices starts the name of each of its veths on the host.
func (o owner) devices() string { return devicePrefix + string(o) }

// table names its nftables table, and is the comment on its rules elsewhere.
func (o owner) table() string { return "forkd-" + string(o) }

// uplink is the host's end of a slot's veth, and the slot's address behind it.
type uplink struct {
	mac     net.HardwareAddr
	address netip.Addr
}

// uplinks connects slots to the host. Daemons share a range without knowing of
// each other: a slot claims its address by a route, which only one can add.
type uplinks struct {
	host      *netlink.Handle
	owner     owner
	addresses netip.Prefix
	// Both count up, so that what was just freed is not taken again.
	lastName, lastAddress atomic.Uint32
}

func openUplinks(owner owner, configured string) (*uplinks, error) {
	addresses, err := chooseRange(configured)
	if err != nil {
		return nil, err
	}
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	u := &uplinks{host: handle, owner: owner, addresses: addresses}
	u.lastAddress.Store(mathrand.Uint32())
	return u, err
}

func (u *uplinks) close() { u.host.Close() }

func chooseRange(configured string) (netip.Prefix, error) {
	if configured != "" {
		return parseRange(configured)
	}
	var routes []netlink.Route
	err := error(netlink.ErrDumpInterrupted)
	for errors.Is(err, netlink.ErrDumpInterrupted) {
		routes, err = netlink.RouteListFiltered(unix.AF_INET, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	}
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("listing the host's routes: %w", err)
	}
	return freeRange(routes)
}

func parseRange(text string) (netip.Prefix, error) {
	const longest = 28
	prefix, err := netip.ParsePrefix(text)
	if err != nil || !prefix.Addr().Is4() || prefix.Bits() > longest || !(policy.Entry{Prefix: prefix}).OpensPrivate() ||
		prefix.Overlaps(netip.MustParsePrefix(network.Subnet)) {
		return prefix, errdefs.Invalid.Errorf("network.netns.range cannot be %.100q: want a private IPv4 CIDR of /%d or larger, apart from %s", text, longest, network.Subnet)
	}
	return prefix.Masked(), nil
}

func freeRange(routes []netlink.Route) (netip.Prefix, error) {
	// Wider routes lead to the internet: the default, or the halves into which a VPN splits it.
	const widest = 8
	var taken []netip.Prefix
	for _, route := range routes {
		if prefix, err := netip.ParsePrefix(route.Dst.String()); err == nil && prefix.Bits() >= widest && route.Protocol != routeProtocol {
			taken = append(taken, prefix)
		}
	}
	for _, candidate := range ranges {
		if !slices.ContainsFunc(taken, candidate.Overlaps) {
			return candidate, nil
		}
	}
	return netip.Prefix{}, errdefs.Conflict.Errorf("the host has routes into all of %v: name a free range in the plugin setting network.netns.range", ranges)
}

// add makes a veth from the host into a namespace, and routes a free address to it.
func (u *uplinks) add(namespace *os.File) (uplink, error) {
	veth, err := u.addVeth(namespace)
	if err != nil {
		return uplink{}, fmt.Errorf("making a veth: %w", err)
	}
	// The slot has no IPv6 either way. This only spares the host a new address, at which browsers drop their connections.
	_ = disableIPv6(veth.Name)
	if err := errors.Join(setForwarding(veth.Name, "1"), u.host.LinkSetUp(veth)); err != nil {
		return uplink{}, err
	}
	address, err := u.claimAddress(veth)
	if err != nil {
		return uplink{}, err
	}
	return uplink{veth.HardwareAddr, address}, u.host.NeighSet(neighbour(veth, address, exitMAC))
}

func (u *uplinks) addVeth(namespace *os.File) (veth *netlink.Veth, err error) {
	const names = 1 << 16
	for range names {
		veth = &netlink.Veth{
			LinkAttrs: netlink.NewLinkAttrs(), PeerName: exitName, PeerHardwareAddr: exitMAC, PeerTxQLen: -1,
			PeerNamespace: netlink.NsFd(namespace.Fd()), PeerNumTxQueues: 1, PeerNumRxQueues: 1,
		}
		veth.Name, veth.NumTxQueues, veth.NumRxQueues = fmt.Sprintf("%s%04x", u.owner.devices(), u.lastName.Add(1)%names), 1, 1
		veth.HardwareAddr = net.HardwareAddr{6, 0, 0, 0, 0, 0}
		_, _ = rand.Read(veth.HardwareAddr[1:])
		if err = u.host.LinkAdd(veth); !errors.Is(err, unix.EEXIST) {
			break
		}
	}
	return veth, err
}

func (u *uplinks) claimAddress(veth netlink.Link) (netip.Addr, error) {
	first := binary.BigEndian.Uint32(u.addresses.Addr().AsSlice())
	usable := u.capacity()
	for range usable {
		address, _ := netip.AddrFromSlice(binary.BigEndian.AppendUint32(nil, first+1+u.lastAddress.Add(1)%usable))
		err := u.host.RouteAdd(&netlink.Route{LinkIndex: veth.Attrs().Index, Dst: alone(address), Scope: netlink.SCOPE_LINK, Protocol: routeProtocol})
		if !errors.Is(err, unix.EEXIST) {
			return address, err
		}
	}
	return netip.Addr{}, u.errFull()
}

// capacity leaves out the first address, which is every slot's next hop.
func (u *uplinks) capacity() uint32 { return 1<<(32-u.addresses.Bits()) - 1 }

func (u *uplinks) errFull() error {
	return errdefs.Unavailable.Errorf("every address of %s is taken: widen the plugin setting network.netns.range", u.addresses)
}

// remain reports whether the host still has any of this owner's veths.
func (u *uplinks) remain() bool {
	devices, err := u.host.LinkList()
	return errors.Is(err, netlink.ErrDumpInterrupted) ||
		slices.ContainsFunc(devices, func(device netlink.Link) bool { return strings.HasPrefix(device.Attrs().Name, u.owner.devices()) })
}
