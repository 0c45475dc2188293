package user

import (
	"context"
	"errors"
	"fmt"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/link/ethernet"
	"gvisor.dev/gvisor/pkg/tcpip/network/arp"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/icmp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"

	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

const (
	nicID = 1
	mtu   = 1500
	// queuedFrames may wait for the guest. More are dropped.
	queuedFrames = 1024
	// window bounds what each connection buffers in each direction.
	window = 256 << 10
)

var (
	guest, gateway = tcpip.AddrFrom4(firewall.Guest.As4()), tcpip.AddrFrom4(firewall.Gateway.As4())
	guestMAC, _    = tcpip.ParseMACAddress(network.GuestMAC)
	gatewayMAC, _  = tcpip.ParseMACAddress(network.GatewayMAC)
)

// guestStack stands for the whole network, as one guest sees it.
type guestStack struct {
	*stack.Stack
	firewall *firewall.Firewall
	nic      wire
	frames   *channel.Endpoint
}

func newGuestStack(fw *firewall.Firewall, nic wire) (*guestStack, error) {
	s := &guestStack{firewall: fw, nic: nic, frames: channel.New(queuedFrames, mtu+header.EthernetMinimumSize, gatewayMAC)}
	// A NIC with offloads leaves the checksums open, and nothing can damage a frame on this wire.
	s.frames.LinkEPCapabilities = stack.CapabilityRXChecksumOffload
	s.Stack = stack.New(stack.Options{
		NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol, arp.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol, udp.NewProtocol, icmp.NewProtocol4},
	})
	s.SetTransportProtocolHandler(tcp.ProtocolNumber, tcp.NewForwarder(s.Stack, window, firewall.MaxPasses, s.forwardTCP).HandlePacket)
	s.SetTransportProtocolHandler(udp.ProtocolNumber, s.forwardUDP)
	if err := errors.Join(s.configure(), s.serveDNS()); err != nil {
		s.Destroy()
		return nil, fmt.Errorf("setting up the guest's network stack: %w", err)
	}
	go s.receive()
	go s.send()
	return s, nil
}

func (s *guestStack) configure() (err error) {
	for _, failure := range []tcpip.Error{
		s.SetTransportProtocolOption(tcp.ProtocolNumber, new(tcpip.TCPSACKEnabled(true))),
		s.SetTransportProtocolOption(tcp.ProtocolNumber, &tcpip.TCPSendBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: window, Max: window}),
		s.SetTransportProtocolOption(tcp.ProtocolNumber, &tcpip.TCPReceiveBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: window, Max: window}),
		// No segment lingers on this wire, and a connection that waits would be one that no pass counts.
		s.SetTransportProtocolOption(tcp.ProtocolNumber, new(tcpip.TCPTimeWaitTimeoutOption(0))),
		s.CreateNIC(nicID, ethernet.New(s.frames)),
		s.AddProtocolAddress(nicID, tcpip.ProtocolAddress{Protocol: ipv4.ProtocolNumber, AddressWithPrefix: gateway.WithPrefix()}, stack.AddressProperties{}),
		s.AddStaticNeighbor(nicID, ipv4.ProtocolNumber, guest, guestMAC),
		// It takes packets for any address, and answers from that address.
		s.SetPromiscuousMode(nicID, true),
		s.SetSpoofing(nicID, true),
	} {
		if failure != nil {
			err = errors.Join(err, errors.New(failure.String()))
		}
	}
	s.SetRouteTable([]tcpip.Route{{Destination: header.IPv4EmptySubnet, NIC: nicID}})
	return err
}

func (s *guestStack) serveDNS() error {
	resolver := tcpip.FullAddress{NIC: nicID, Addr: gateway, Port: firewall.DNSPort}
	packets, err := gonet.DialUDP(s.Stack, &resolver, nil, ipv4.ProtocolNumber)
	if err != nil {
		return err
	}
	streams, err := gonet.ListenTCP(s.Stack, resolver, ipv4.ProtocolNumber)
	if err == nil {
		s.firewall.ServeDNS(packets, streams)
	}
	return err
}

func (s *guestStack) close() {
	s.nic.Close()
	s.Destroy()
	s.frames.Close()
}

func (s *guestStack) receive() {
	frame := make([]byte, maxFrame)
	for {
		size, err := s.nic.Read(frame)
		if err != nil {
			return
		}
		if s.screen(frame[:size]) {
			packet := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(frame[:size])})
			s.frames.InjectInbound(0, packet)
			packet.DecRef()
		}
	}
}

// screen reports whether a frame is for the stack. It deals with the others: ICMP, forgeries and other protocols.
func (s *guestStack) screen(frame header.Ethernet) bool {
	if len(frame) < header.EthernetMinimumSize {
		return false
	}
	payload := []byte(frame[header.EthernetMinimumSize:])
	if request := header.ARP(payload); frame.Type() == arp.ProtocolNumber {
		return request.IsValid() && tcpip.AddrFrom4Slice(request.ProtocolAddressSender()) == guest &&
			tcpip.AddrFrom4Slice(request.ProtocolAddressTarget()) == gateway
	}
	packet := header.IPv4(payload)
	if frame.Type() != ipv4.ProtocolNumber || !packet.IsValid(len(packet)) || packet.SourceAddress() != guest {
		return false
	}
	switch packet.TransportProtocol() {
	case tcp.ProtocolNumber, udp.ProtocolNumber:
		return true
	case icmp.ProtocolNumber4:
		// The stack would answer an echo itself, whatever its address.
		if packet.DestinationAddress() == gateway {
			return true
		}
		s.forwardEcho(packet)
	default:
		s.firewall.Admit(firewall.FlowTo(packet.Protocol(), packet.DestinationAddressSlice(), 0))
	}
	return false
}

func (s *guestStack) send() {
	for {
		packet := s.frames.ReadContext(context.Background())
		if packet == nil {
			return
		}
		frame := packet.ToView()
		packet.DecRef()
		_, _ = s.nic.Write(frame.AsSlice()) // a wire may lose frames
		frame.Release()
	}
}
