package netns

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

// startedFlow reads the headers of a packet that belongs to no known flow. It reports
// false for one that starts none, such as the middle of a connection from before a fork.
func startedFlow(packet header.IPv4) (firewall.Flow, bool) {
	if len(packet) < header.IPv4MinimumSize || len(packet) < int(packet.HeaderLength()) {
		return firewall.Flow{}, false
	}
	var port uint16
	switch rest := []byte(packet[packet.HeaderLength():]); packet.Protocol() {
	case unix.IPPROTO_TCP:
		if len(rest) < header.TCPMinimumSize || header.TCP(rest).Flags()&(header.TCPFlagSyn|header.TCPFlagAck) != header.TCPFlagSyn {
			return firewall.Flow{}, false
		}
		port = header.TCP(rest).DestinationPort()
	case unix.IPPROTO_UDP:
		if len(rest) < header.UDPMinimumSize {
			return firewall.Flow{}, false
		}
		port = header.UDP(rest).DestinationPort()
	case unix.IPPROTO_ICMP:
		if len(rest) < header.ICMPv4MinimumSize || header.ICMPv4(rest).Type() != header.ICMPv4Echo {
			return firewall.Flow{}, false
		}
	}
	return firewall.FlowTo(packet.Protocol(), packet.DestinationAddressSlice(), port), true
}

// endFlows ends the flows of a namespace that the firewall no longer allows.
func endFlows(namespace *os.File, fw *firewall.Firewall) error {
	err := host.InNetworkNamespace(namespace, func() error {
		ended, err := forgetMatching(func(tracked *netlink.ConntrackFlow) bool {
			// Deciding may use the host's routes and resolver, which this thread cannot see.
			verdict := make(chan bool)
			go func() {
				relayed := tracked.Reverse.SrcIP.Equal(firewall.Gateway.AsSlice())
				verdict <- !fw.Allows(firewall.FlowTo(tracked.Forward.Protocol, tracked.Forward.DstIP, tracked.Forward.DstPort), relayed)
			}()
			return <-verdict
		})
		return errors.Join(err, prod(ended))
	})
	if err != nil {
		return fmt.Errorf("ending the connections that are now denied: %w", err)
	}
	return nil
}

type flowFilter func(*netlink.ConntrackFlow) bool

func anyFlow(*netlink.ConntrackFlow) bool { return true }

func (f flowFilter) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool { return f(flow) }

// forgetMatching stops tracking flows of the calling thread's namespace, and returns the TCP connections among them.
func forgetMatching(matches flowFilter) (connections []netlink.IPTuple, err error) {
	// Listing them sweeps the table that all namespaces share, which takes far longer than making a slot.
	if !tracksAny() {
		return nil, nil
	}
	tracker, err := netlink.NewHandle(unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, err
	}
	defer tracker.Close()
	noting := flowFilter(func(flow *netlink.ConntrackFlow) bool {
		matched := matches(flow)
		if matched && flow.Forward.Protocol == unix.IPPROTO_TCP {
			connections = append(connections, flow.Forward)
		}
		return matched
	})
	for err = netlink.ErrDumpInterrupted; errors.Is(err, netlink.ErrDumpInterrupted); {
		_, err = tracker.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, noting)
	}
	return connections, err
}

// prod tells the guest that connections have ended, though it may only be reading
// from them. A reset needs their sequence numbers. So each gets a SYN, which the
// guest answers with those numbers, and the slot's rules answer that with the reset.
func prod(connections []netlink.IPTuple) error {
	if len(connections) == 0 {
		return nil
	}
	tap, err := net.InterfaceByName(tapName)
	if err != nil {
		return err
	}
	socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	guest := &unix.SockaddrLinklayer{
		Ifindex: tap.Index, Halen: uint8(len(guestMAC)),
		Protocol: binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_IP)),
	}
	copy(guest.Addr[:], guestMAC)
	for _, connection := range connections {
		// A guest that misses it is reset when it next sends.
		_ = unix.Sendto(socket, synFromServer(connection), 0, guest)
	}
	return nil
}

func synFromServer(connection netlink.IPTuple) []byte {
	const size = header.IPv4MinimumSize + header.TCPMinimumSize
	server, guest := tcpip.AddrFromSlice(connection.DstIP.To4()), tcpip.AddrFromSlice(connection.SrcIP.To4())
	ip := header.IPv4(make([]byte, size))
	ip.Encode(&header.IPv4Fields{TotalLength: size, TTL: 64, Protocol: unix.IPPROTO_TCP, SrcAddr: server, DstAddr: guest})
	ip.SetChecksum(^ip.CalculateChecksum())
	tcp := header.TCP(ip.Payload())
	tcp.Encode(&header.TCPFields{SrcPort: connection.DstPort, DstPort: connection.SrcPort, DataOffset: header.TCPMinimumSize, Flags: header.TCPFlagSyn})
	tcp.SetChecksum(^tcp.CalculateChecksum(header.PseudoHeaderChecksum(header.TCPProtocolNumber, server, guest, header.TCPMinimumSize)))
	return ip
}
