// Package ports connects to a guest's TCP ports, and publishes them on the host.
package ports

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/forkd/forkd/core/base/relay"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
)

const maxPorts, maxConnections = 64, 256

// Service reaches the ports of one host's sandboxes.
type Service struct {
	m *sandbox.Manager
	// loopbackOnly refuses to publish a port beyond loopback.
	loopbackOnly bool
	states       sandbox.Attachment[state]
}

// state has one sandbox's listeners and connections.
type state struct {
	// listeners has the function that ends each published port.
	listeners   sync.Map
	connections atomic.Int32
}

// New returns a service that publishes again the ports of the sandboxes that are recovered.
func New(m *sandbox.Manager, loopbackOnly bool) *Service {
	svc := &Service{m: m, loopbackOnly: loopbackOnly}
	m.Register(sandbox.Hooks{Added: svc.republish, Removed: func(_ context.Context, s *sandbox.Sandbox) error { svc.closeAll(s); return nil }})
	return svc
}

// Close follows the Manager's, and frees the ports for the next daemon.
func (svc *Service) Close() {
	for _, s := range svc.m.All() {
		svc.closeAll(s)
	}
}

// Publish listens on hostAddr, by default a free port on loopback, until the sandbox is killed.
func (svc *Service) Publish(ctx context.Context, id string, port uint16, hostAddr string) (published sandbox.Port, err error) {
	if hostAddr != "" {
		if err := tenant.RequireAdmin(ctx, "host_addr"); err != nil {
			return published, err
		}
	}
	wanted, err := netip.ParseAddrPort(cmp.Or(hostAddr, "127.0.0.1:0"))
	if err != nil {
		return published, errdefs.Invalid.Errorf("host_addr: %.80q is not an address with a port, such as 127.0.0.1:8000", hostAddr)
	}
	if svc.loopbackOnly && !wanted.Addr().IsLoopback() {
		return published, errdefs.Unsupported.Errorf("host_addr: refusing to listen on %s, because guests are emulated; "+
			"use `forkd forward`, or set require_kvm to false", wanted)
	}
	s, err := svc.m.Find(ctx, id)
	if err != nil {
		return published, err
	}
	stop := func() {}
	err = s.Edit(ctx, func(record *sandbox.Record) error {
		if i := slices.IndexFunc(record.Ports, func(p sandbox.Port) bool { return p.Port == port }); i >= 0 {
			published = record.Ports[i]
			if hostAddr != "" && published.HostAddr != netip.AddrPortFrom(wanted.Addr(), cmp.Or(wanted.Port(), published.HostAddr.Port())) {
				return errdefs.Conflict.Errorf("port %d is already published, on %s", port, published.HostAddr)
			}
			return nil
		}
		if len(record.Ports) >= maxPorts {
			return errdefs.Invalid.Errorf("sandbox %s has its limit of %d published ports", id, maxPorts)
		}
		if published, err = svc.listen(s, port, wanted); err != nil {
			return errdefs.Conflict.Errorf("host_addr: %w", err)
		}
		record.Ports, stop = append(slices.Clip(record.Ports), published), svc.states.Of(s).stopper(port)
		return nil
	})
	if err != nil {
		stop()
	}
	return published, err
}

// Unpublish also ends the port's connections.
func (svc *Service) Unpublish(ctx context.Context, id string, port uint16) error {
	s, err := svc.m.Find(ctx, id)
	if err != nil {
		return err
	}
	var stop func()
	err = s.Edit(ctx, func(record *sandbox.Record) error {
		others := slices.DeleteFunc(slices.Clone(record.Ports), func(p sandbox.Port) bool { return p.Port == port })
		if len(others) == len(record.Ports) {
			return errdefs.NotFound.Errorf("port %d of sandbox %s is not published", port, id)
		}
		record.Ports, stop = others, svc.states.Of(s).stopper(port)
		return nil
	})
	if err == nil {
		stop()
	}
	return err
}

// republish listens for the ports that are on record. One whose address was taken meanwhile gets another.
func (svc *Service) republish(s *sandbox.Sandbox) {
	var ports []sandbox.Port
	known := s.Record().Ports
	for _, port := range known {
		opened, err := svc.listen(s, port.Port, port.HostAddr)
		if err != nil {
			opened, err = svc.listen(s, port.Port, netip.MustParseAddrPort("127.0.0.1:0"))
			slog.Warn("a published port has lost its address", "sandbox", s.ID, "was", port.HostAddr, "now", opened.HostAddr)
		}
		if err == nil {
			ports = append(ports, opened)
		}
	}
	if !slices.Equal(ports, known) {
		if err := s.Edit(s.Life(), func(record *sandbox.Record) error { record.Ports = ports; return nil }); err != nil {
			slog.Error("recording a sandbox's ports", "sandbox", s.ID, "error", err)
		}
	}
}

func (svc *Service) listen(s *sandbox.Sandbox, port uint16, address netip.AddrPort) (sandbox.Port, error) {
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(address))
	if err != nil {
		return sandbox.Port{}, err
	}
	ctx, cancel := context.WithCancel(s.AsOwner(s.Life()))
	svc.states.Of(s).listeners.Store(port, func() {
		cancel()
		listener.Close() // at once, so that the address is free when the call returns
	})
	go relay.Serve(ctx, listener, func(conn relay.Conn) {
		if tunnel, err := svc.Dial(ctx, s.ID, port); err == nil {
			_ = relay.Join(tunnel.Context(), conn, tunnel)
		} else {
			relay.Reset(conn)
		}
	})
	return sandbox.Port{Port: port, HostAddr: netip.AddrPortFrom(address.Addr(), listener.Addr().(*net.TCPAddr).AddrPort().Port())}, nil
}

// stopper returns the function that ends the port's present listener, and no later one.
func (own *state) stopper(port uint16) func() {
	if stop, found := own.listeners.Load(port); found {
		return stop.(func())
	}
	return func() {}
}

func (svc *Service) closeAll(s *sandbox.Sandbox) {
	for _, port := range s.Record().Ports {
		svc.states.Of(s).stopper(port.Port)()
	}
}

// Dial connects to any port of the guest. The sandbox is not idle until the tunnel is closed or ctx ends.
func (svc *Service) Dial(ctx context.Context, id string, port uint16) (*guest.Tunnel, error) {
	s, err := svc.m.Find(ctx, id)
	if err != nil {
		return nil, err
	}
	own := svc.states.Of(s)
	if own.connections.Add(1) > maxConnections {
		own.connections.Add(-1)
		return nil, errdefs.Unavailable.Errorf("sandbox %s has its limit of %d connections", id, maxConnections)
	}
	dialed, failed := make(chan *guest.Tunnel), make(chan error, 1)
	go func() {
		defer own.connections.Add(-1)
		failed <- svc.m.Visit(ctx, id, func(v sandbox.Visit) error {
			tunnel, err := v.Guest.Dial(ctx, port)
			if err != nil {
				return err
			}
			dialed <- tunnel
			<-tunnel.Context().Done()
			return tunnel.Close()
		})
	}()
	select {
	case tunnel := <-dialed:
		return tunnel, nil
	case err := <-failed:
		return nil, err
	}
}
