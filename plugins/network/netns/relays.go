package netns

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

// handshakeTimeout is how long a guest has to finish a connection that its server has taken.
const handshakeTimeout = 30 * time.Second

// relays carry the connections that the slot's rules redirect to the helper. The
// guest's SYN waits in the kernel until the server has answered, so that
// connect fails in the guest if it fails on the host.
type relays struct {
	firewall *firewall.Firewall

	mu      sync.Mutex
	pending map[attempt]*pendingConn
}

// attempt is a connection that the guest has begun.
type attempt struct {
	sourcePort  uint16
	destination netip.AddrPort
}

// pendingConn is where a relay gets the guest's end.
type pendingConn struct {
	// expected is set once the SYN has been let through.
	expected bool
	conn     chan firewall.TCPStream
}

// begin calls verdict once, with the mark for the SYN. It reports false, and does nothing, for a SYN that is a repeat.
func (r *relays) begin(a attempt, verdict func(mark uint32)) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pending[a] != nil {
		return false
	}
	waiting := &pendingConn{conn: make(chan firewall.TCPStream, 1)}
	r.pending[a] = waiting
	go r.relay(a, waiting, verdict)
	return true
}

func (r *relays) relay(a attempt, waiting *pendingConn, verdict func(mark uint32)) {
	if pass := r.firewall.Open(firewall.Flow{Protocol: firewall.TCP, Destination: a.destination}); pass != nil {
		defer pass.Close()
		pass.Relay(func() (firewall.Stream, error) {
			r.mu.Lock()
			waiting.expected = true
			r.mu.Unlock()
			verdict(markIntercepted)
			ctx, cancel := context.WithTimeout(context.Background(), handshakeTimeout)
			defer cancel()
			defer pass.OnEnd(cancel)()
			select {
			case guest := <-waiting.conn:
				return guest, nil
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		})
	}
	r.forget(a, waiting)
	if !waiting.expected {
		verdict(markDenied)
	}
}

func (r *relays) forget(a attempt, waiting *pendingConn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pending[a] == waiting {
		delete(r.pending, a)
	}
	if len(waiting.conn) > 0 { // it came too late
		(<-waiting.conn).Reset()
	}
}

// serve hands each redirected connection to its relay.
func (r *relays) serve(listener *net.TCPListener) {
	for {
		conn, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(100 * time.Millisecond) // out of descriptors
			continue
		}
		if guest := (firewall.TCPStream{TCPConn: conn}); !r.deliver(guest) {
			guest.Reset()
		}
	}
}

func (r *relays) deliver(guest firewall.TCPStream) bool {
	destination, err := originalDestination(guest.TCPConn)
	source, ok := guest.RemoteAddr().(*net.TCPAddr)
	if err != nil || !ok {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	give := func(a attempt) bool {
		waiting := r.pending[a]
		if waiting == nil || !waiting.expected {
			return false
		}
		delete(r.pending, a)
		waiting.conn <- guest
		return true
	}
	if give(attempt{source.AddrPort().Port(), destination}) {
		return true
	}
	// The redirect changes a source port that is in use for another destination.
	for a := range r.pending {
		if a.destination == destination && give(a) {
			return true
		}
	}
	return false
}

func originalDestination(conn *net.TCPConn) (netip.AddrPort, error) {
	// The option is a sockaddr_in, which fits into this type's first field.
	var option *unix.IPv6Mreq
	err := fsutil.WithDescriptor(conn, func(fd int) (err error) {
		option, err = unix.GetsockoptIPv6Mreq(fd, unix.SOL_IP, unix.SO_ORIGINAL_DST)
		return err
	})
	if err != nil {
		return netip.AddrPort{}, err
	}
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte(option.Multiaddr[4:8])), binary.BigEndian.Uint16(option.Multiaddr[2:4])), nil
}
