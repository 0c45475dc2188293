package main

import (
	"context"
	"fmt"
	"net"
	"net/netip"

	"github.com/forkd/forkd/core/base/relay"
)

// publish passes connections on to the same port of the lab, until ctx ends.
func (m *machine) publish(ctx context.Context, text string) error {
	address, err := netip.ParseAddrPort(text)
	if err != nil || !address.Addr().IsLoopback() || address.Port() == 0 {
		return fmt.Errorf("%q is not a loopback address with a port, such as 127.0.0.1:8889", text)
	}
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(address))
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { listener.Close() })
	go func() {
		for conn, err := listener.AcceptTCP(); err == nil; conn, err = listener.AcceptTCP() {
			go m.pass(ctx, conn, address.Port())
		}
	}()
	return nil
}

func (m *machine) pass(ctx context.Context, conn *net.TCPConn, port uint16) {
	if tunnel, err := m.guest.Dial(ctx, port); err == nil {
		_ = relay.Join(ctx, conn, tunnel)
	} else {
		relay.Reset(conn)
	}
}
