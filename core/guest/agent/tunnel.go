package agent

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/forkd/forkd/core/guest/wire"
)

// connectTimeout is for a server whose queue is full. A closed port answers at once.
const connectTimeout = 30 * time.Second

// runTunnel joins the job to a server. The job ends with what the server
// sends, and its input can go on until it is released.
func runTunnel(j *job, request *wire.Start, input io.ReadCloser) {
	defer input.Close()
	conn, err := dial(request)
	if err != nil {
		j.fail(err)
		return
	}
	defer conn.Close()
	j.markLaunched()
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		defer input.Close()
		_ = relay(conn, input)
		_ = conn.CloseWrite()
	}()
	go func() {
		if err := relay(j, conn); err != nil {
			j.fail(err)
		} else {
			j.finish(&wire.Exit{})
		}
	}()
	<-j.stopped
	// What was taken from the host may not have been written yet.
	_ = conn.SetWriteDeadline(time.Now().Add(connectTimeout))
	<-sent
}

func relay(to io.Writer, from io.Reader) error {
	buffer := pipeBuffers.Get().(*[pipeReadSize]byte)
	defer pipeBuffers.Put(buffer)
	_, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, buffer[:])
	return err
}

// dial reaches an address, or finds a port's server on whichever of the guest's addresses it listens.
func dial(request *wire.Start) (conn *net.TCPConn, first error) {
	if address := request.GetDial(); address != "" {
		outside, err := net.DialTimeout("tcp", address, connectTimeout)
		conn, _ = outside.(*net.TCPConn) // nil after a failure
		return conn, err
	}
	port := uint16(request.GetConnect())
	ctx, cancel := context.WithTimeout(context.Background(), connectTimeout)
	defer cancel()
	for _, address := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback(), netip.MustParsePrefix(guestAddress).Addr()} {
		// Keep-alive probes would wake an idle guest.
		conn, err := (&net.Dialer{KeepAlive: -1}).DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(address, port))
		if err == nil {
			return conn, nil
		} else if first == nil {
			first = err
		}
	}
	return nil, fmt.Errorf("nothing answers on the guest's port %d: %w", port, first)
}
