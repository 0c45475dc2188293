package user

import (
	"errors"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

const (
	// udpIdle ends a UDP flow in which nothing moves.
	udpIdle     = time.Minute
	maxDatagram = 1 << 16
)

// forwardTCP resets a connection that is denied, or that the server does not take.
func (s *guestStack) forwardTCP(request *tcp.ForwarderRequest) {
	id := request.ID()
	pass := s.firewall.Open(firewall.FlowTo(syscall.IPPROTO_TCP, id.LocalAddress.AsSlice(), id.LocalPort))
	if pass == nil {
		request.Complete(true)
		return
	}
	defer pass.Close()
	var endpoint tcpip.Endpoint
	pass.Relay(func() (firewall.Stream, error) {
		var events waiter.Queue
		var err tcpip.Error
		if endpoint, err = request.CreateEndpoint(&events); err != nil {
			return nil, errors.New(err.String())
		}
		request.Complete(false)
		// It finds the connections that a guest has forgotten.
		endpoint.SocketOptions().SetKeepAlive(true)
		return stream{gonet.NewTCPConn(&events, endpoint), endpoint}, nil
	})
	if endpoint == nil {
		request.Complete(true)
		return
	}
	// What the guest has yet to read is still in memory, and so still needs the pass.
	defer pass.OnEnd(endpoint.Abort)()
	endpoint.(*tcp.Endpoint).Wait()
}

type stream struct {
	*gonet.TCPConn
	endpoint tcpip.Endpoint
}

func (s stream) Reset() { s.endpoint.Abort() }

// forwardUDP takes the first datagram of a flow. If it reports false, the stack answers that the port is unreachable.
func (s *guestStack) forwardUDP(id stack.TransportEndpointID, packet *stack.PacketBuffer) (taken bool) {
	pass := s.firewall.Open(firewall.FlowTo(syscall.IPPROTO_UDP, id.LocalAddress.AsSlice(), id.LocalPort))
	if pass == nil {
		return false
	}
	server, err := pass.Dial()
	if err != nil {
		pass.Close()
		return false
	}
	udp.NewForwarder(s.Stack, func(request *udp.ForwarderRequest) {
		var events waiter.Queue
		if endpoint, err := request.CreateEndpoint(&events); err == nil {
			taken = true
			go relayDatagrams(pass, gonet.NewUDPConn(&events, endpoint), server)
		}
	}).HandlePacket(id, packet)
	if !taken {
		server.Close()
		pass.Close()
	}
	return taken
}

func relayDatagrams(pass *firewall.Pass, guest, server net.Conn) {
	pass.OnEnd(func() {
		guest.Close()
		server.Close()
	})
	var lastMoved atomic.Pointer[time.Time]
	lastMoved.Store(new(time.Now()))
	pour := func(to, from net.Conn) {
		defer pass.Close()
		datagram := make([]byte, maxDatagram)
		for time.Since(*lastMoved.Load()) < udpIdle {
			_ = from.SetReadDeadline(lastMoved.Load().Add(udpIdle))
			size, err := from.Read(datagram)
			if failure, ok := errors.AsType[net.Error](err); (ok && failure.Timeout()) || errors.Is(err, syscall.ECONNREFUSED) {
				continue
			} else if err != nil {
				return
			}
			lastMoved.Store(new(time.Now()))
			_, _ = to.Write(datagram[:size]) // UDP may lose it
		}
	}
	go pour(guest, server)
	pour(server, guest)
}
