package user

import (
	"bytes"
	"net"
	"slices"
	"time"

	"golang.org/x/net/icmp"
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

const echoTimeout = 5 * time.Second

// openPingSocket prefers the kind that a plain user may have. Root can always have a raw one.
func openPingSocket() (socket *icmp.PacketConn, raw bool, err error) {
	if socket, err = icmp.ListenPacket("udp4", "0.0.0.0"); err == nil {
		return socket, false, nil
	}
	if socket, rawErr := icmp.ListenPacket("ip4:icmp", "0.0.0.0"); rawErr == nil {
		return socket, true, nil
	}
	return nil, false, err
}

// forwardEcho repeats an echo request from the host, if it fits into one packet. Other ICMP is dropped.
func (s *guestStack) forwardEcho(packet header.IPv4) {
	request := header.ICMPv4(packet.Payload())
	if packet.More() || packet.FragmentOffset() != 0 || len(packet) > mtu || len(request) < header.ICMPv4MinimumSize || request.Type() != header.ICMPv4Echo {
		return
	}
	server := packet.DestinationAddress()
	pass := s.firewall.Open(firewall.FlowTo(packet.Protocol(), server.AsSlice(), 0))
	if pass == nil {
		return
	}
	request = slices.Clone(request)
	go func() {
		defer pass.Close()
		if ping(pass, server.AsSlice(), request) {
			_ = s.WritePacketToRemote(nicID, guestMAC, header.IPv4ProtocolNumber, buffer.MakeWithData(echoReply(server, request)))
		}
	}()
}

// ping reports whether the server answered.
func ping(pass *firewall.Pass, server net.IP, request header.ICMPv4) bool {
	socket, raw, err := openPingSocket()
	if err != nil {
		return false
	}
	pass.OnEnd(func() { socket.Close() })
	var to net.Addr = &net.UDPAddr{IP: server}
	if raw {
		to = &net.IPAddr{IP: server}
	}
	_ = socket.SetDeadline(time.Now().Add(echoTimeout))
	if _, err := socket.WriteTo(request, to); err != nil {
		return false
	}
	for received := make([]byte, mtu); ; {
		size, from, err := socket.ReadFrom(received)
		if err != nil {
			return false
		}
		// A raw socket gets all the host's ICMP. The other kind replaces the identifier.
		reply := header.ICMPv4(received[:size])
		if size == len(request) && from.String() == to.String() && reply.Type() == header.ICMPv4EchoReply &&
			reply.Sequence() == request.Sequence() && bytes.Equal(reply.Payload(), request.Payload()) {
			return true
		}
	}
}

func echoReply(server tcpip.Address, request header.ICMPv4) []byte {
	packet := header.IPv4(append(make([]byte, header.IPv4MinimumSize), request...))
	packet.Encode(&header.IPv4Fields{TotalLength: uint16(len(packet)), TTL: 64, Protocol: uint8(header.ICMPv4ProtocolNumber), SrcAddr: server, DstAddr: guest})
	packet.SetChecksum(^packet.CalculateChecksum())
	reply := header.ICMPv4(packet.Payload())
	reply.SetType(header.ICMPv4EchoReply)
	reply.SetChecksum(0)
	reply.SetChecksum(^checksum.Checksum(reply, 0))
	return packet
}
