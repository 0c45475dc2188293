// Package user is the network backend that needs no privilege. Each guest's
// frames end in a gVisor netstack in the helper, which makes ordinary connections
// from the host in their place.
package user

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

type driver struct{ outside *firewall.Host }

// New returns the backend, for ServeDetached.
func New(env plugin.Env) network.NetworkServer {
	return firewall.NewServer(env, func(outside *firewall.Host) firewall.Driver { return driver{outside} })
}

func (driver) Probe() (*network.Info, error) {
	info := &network.Info{LinkKind: network.LinkKind_LINK_KIND_ENDPOINT}
	socket, _, err := openPingSocket()
	if err == nil {
		return info, socket.Close()
	}
	info.Warning = fmt.Sprintf("guests cannot ping (%v): run `sysctl net.ipv4.ping_group_range=\"%d %[2]d\"` as root", err, os.Getegid())
	return info, nil
}

func (driver) Start() error { return nil }

func (driver) Stop() {}

func (d driver) Prepare(dir string) (firewall.Link, error) {
	return &link{firewall: firewall.New(d.outside), endpoint: filepath.Join(dir, "endpoint")}, os.MkdirAll(dir, 0o700)
}

// Adopt has nothing to find but the endpoint, which belongs to the VMM.
func (d driver) Adopt(dir string) (firewall.Link, error) { return d.Prepare(dir) }

type link struct {
	firewall *firewall.Firewall
	endpoint string
	// stack is nil until the link is bound. Until then the VMM drops the guest's frames.
	stack *guestStack
}

func (l *link) Firewall() *firewall.Firewall { return l.firewall }

func (l *link) Describe() *network.Link {
	return &network.Link{Kind: network.LinkKind_LINK_KIND_ENDPOINT, Endpoint: l.endpoint}
}

// Enforce need end no flow: each has a pass from the firewall.
func (l *link) Enforce(*policy.Policy) error {
	if l.stack != nil {
		return nil
	}
	if _, err := os.Stat(l.endpoint); errors.Is(err, os.ErrNotExist) {
		return nil // it has no VMM yet, and so nothing to carry
	}
	nic, err := openWire(l.endpoint)
	if err != nil {
		return fmt.Errorf("reaching the guest's NIC: %w", err)
	}
	if l.stack, err = newGuestStack(l.firewall, nic); err != nil {
		nic.Close()
	}
	return err
}

func (l *link) Abandon() { l.Release() }

func (l *link) Release() {
	l.firewall.Close()
	if l.stack != nil {
		go l.stack.close()
	}
}
