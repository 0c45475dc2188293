package sandbox

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/relay"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/tenant"
)

const (
	maxPorts, maxConnections = 64, 256
	// acceptDelay follows a failure such as a lack of descriptors.
	acceptDelay = 100 * time.Millisecond
)

// Port is a guest's TCP port that the host listens for.
type Port struct {
	Port     uint16         `json:"port"`
	HostAddr netip.AddrPort `json:"host_addr"`
}

// Publish listens on hostAddr, by default a free port on loopback, until the sandbox is killed.
func (m *Manager) Publish(ctx context.Context, id string, port uint16, hostAddr string) (published Port, err error) {
	if hostAddr != "" {
		if err := tenant.RequireAdmin(ctx, "host_addr"); err != nil {
			return published, err
		}
	}
	wanted, err := netip.ParseAddrPort(cmp.Or(hostAddr, "127.0.0.1:0"))
	if err != nil {
		return published, errdefs.Invalid.Errorf("host_addr: %.80q is not an address with a port, such as 127.0.0.1:8000", hostAddr)
	}
	if m.parts.LoopbackOnly && !wanted.Addr().IsLoopback() {
		return published, errdefs.Unsupported.Errorf("host_addr: refusing to listen on %s, because guests are emulated; "+
			"use `forkd forward`, or set require_kvm to false", wanted)
	}
	_, err = m.change(ctx, id, func(s *sandbox) error {
		record, _ := s.current()
		if i := slices.IndexFunc(record.Ports, func(p Port) bool { return p.Port == port }); i >= 0 {
			published = record.Ports[i]
			if hostAddr != "" && published.HostAddr != netip.AddrPortFrom(wanted.Addr(), cmp.Or(wanted.Port(), published.HostAddr.Port())) {
				return errdefs.Conflict.Errorf("port %d is already published, on %s", port, published.HostAddr)
			}
			return nil
		}
		if len(record.Ports) >= maxPorts {
			return errdefs.Invalid.Errorf("sandbox %s has its limit of %d published ports", id, maxPorts)
		}
		if published, err = m.listen(s, id, Port{port, wanted}); err != nil {
			return errdefs.Conflict.Errorf("host_addr: %w", err)
		}
		if err = m.amend(s, func(record *Record) { record.Ports = append(slices.Clip(record.Ports), published) }); err != nil {
			s.stopListeningFor(port)
		}
		return err
	})
	return published, err
}

// Unpublish also ends the port's connections.
func (m *Manager) Unpublish(ctx context.Context, id string, port uint16) error {
	_, err := m.change(ctx, id, func(s *sandbox) error {
		record, _ := s.current()
		others := slices.DeleteFunc(slices.Clone(record.Ports), func(p Port) bool { return p.Port == port })
		if len(others) == len(record.Ports) {
			return errdefs.NotFound.Errorf("port %d of sandbox %s is not published", port, id)
		}
		err := m.amend(s, func(record *Record) { record.Ports = others })
		if err == nil {
			s.stopListeningFor(port)
		}
		return err
	})
	return err
}

// republish listens for the ports of the last daemon. One whose address was taken meanwhile gets another.
func (m *Manager) republish(s *sandbox) {
	s.change.Lock()
	defer s.change.Unlock()
	record, _ := s.current()
	var ports []Port
	for _, port := range record.Ports {
		opened, err := m.listen(s, record.ID, port)
		if err != nil {
			opened, err = m.listen(s, record.ID, Port{port.Port, netip.MustParseAddrPort("127.0.0.1:0")})
			slog.Warn("a published port has lost its address", "sandbox", record.ID, "was", port.HostAddr, "now", opened.HostAddr)
		}
		if err == nil {
			ports = append(ports, opened)
		}
	}
	if !slices.Equal(ports, record.Ports) {
		if err := m.amend(s, func(record *Record) { record.Ports = ports }); err != nil {
			slog.Error("recording a sandbox's ports", "sandbox", record.ID, "error", err)
		}
	}
}

// listen needs change, as the next two do.
func (m *Manager) listen(s *sandbox, id string, port Port) (Port, error) {
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(port.HostAddr))
	if err != nil {
		return Port{}, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	if s.listeners == nil {
		s.listeners = map[uint16]func(){}
	}
	s.listeners[port.Port] = func() {
		cancel()
		listener.Close()
	}
	go m.accept(ctx, listener, id, port.Port)
	return Port{port.Port, netip.AddrPortFrom(port.HostAddr.Addr(), listener.Addr().(*net.TCPAddr).AddrPort().Port())}, nil
}

func (s *sandbox) stopListeningFor(port uint16) {
	if stop := s.listeners[port]; stop != nil {
		stop()
		delete(s.listeners, port)
	}
}

func (s *sandbox) stopListening() {
	for port := range s.listeners {
		s.stopListeningFor(port)
	}
}

func (m *Manager) accept(ctx context.Context, listener *net.TCPListener, id string, port uint16) {
	for {
		conn, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(acceptDelay)
			continue
		}
		go func() {
			tunnel, err := m.Dial(ctx, id, port)
			if err != nil {
				relay.Reset(conn)
				return
			}
			_ = relay.Join(tunnel.Context(), conn, tunnel)
		}()
	}
}

// Dial connects to any port of the guest. The sandbox is not idle until the tunnel is closed or ctx ends.
func (m *Manager) Dial(ctx context.Context, id string, port uint16) (*guest.Tunnel, error) {
	s, err := m.find(ctx, id)
	if err != nil {
		return nil, err
	}
	if !s.countConnection(1) {
		return nil, errdefs.Unavailable.Errorf("sandbox %s has its limit of %d connections", id, maxConnections)
	}
	dialed, failed := make(chan *guest.Tunnel), make(chan error, 1)
	go func() {
		defer s.countConnection(-1)
		failed <- m.visit(ctx, id, func(client *guest.Client, _ Record) error {
			tunnel, err := client.Dial(ctx, port)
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

func (s *sandbox) countConnection(change int) (allowed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if allowed = s.connections+change <= maxConnections; allowed {
		s.connections += change
	}
	return allowed
}
