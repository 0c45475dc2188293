// Package intercept puts a sandbox's secrets into its HTTPS requests, outside
// the guest. A network backend hands it the connections that may be for a
// secret's host. Nothing here logs, since any text from a server may hold a value.
package intercept

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"

	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/network"
)

// These bound one sandbox's connections that are being read or terminated, and the requests on all of them.
const maxConnections, maxRequests = 256, 256

type dialer = func(context.Context) (net.Conn, error)

type secret struct {
	placeholder, value, header string
	hosts                      []policy.Entry
	disguises                  []disguise
}

// Proxy serves one sandbox's secrets.
type Proxy struct {
	issuer  *issuer
	secrets []secret
	// These have a place for each that is allowed.
	connections, requests chan struct{}
}

// New checks the secrets and the authority.
func New(authority *network.Authority, secrets []*network.Secret) (*Proxy, error) {
	p := &Proxy{connections: make(chan struct{}, maxConnections), requests: make(chan struct{}, maxRequests)}
	for _, given := range secrets {
		if given.GetPlaceholder() == "" || given.GetValue() == "" {
			return nil, errdefs.Invalid.Errorf("the secret %.60q lacks a placeholder or a value", given.GetName())
		}
		s := secret{placeholder: given.GetPlaceholder(), value: given.GetValue(), header: given.GetHeader()}
		for _, host := range given.GetHosts() {
			entry, err := policy.ParseEntry(host)
			if err != nil || entry.Host == "" {
				return nil, errdefs.Invalid.Errorf("the secret %.60q has the host %.100q, which is not a name", given.GetName(), host)
			}
			s.hosts = append(s.hosts, entry)
		}
		s.disguises = disguisesOf(s)
		p.secrets = append(p.secrets, s)
	}
	var err error
	if p.issuer, err = newIssuer(authority); err != nil {
		return nil, errdefs.Invalid.Errorf("the certificate authority for secrets: %w", err)
	}
	return p, nil
}

// Covers reports whether some secret is for this host and port.
func (p *Proxy) Covers(name string, port uint16) bool { return len(p.secretsFor(name, port)) > 0 }

func (p *Proxy) secretsFor(name string, port uint16) (secrets []secret) {
	for _, s := range p.secrets {
		if slices.ContainsFunc(s.hosts, func(host policy.Entry) bool { return host.Covers(name, port) }) {
			secrets = append(secrets, s)
		}
	}
	return secrets
}

// Connection is one that a guest has made.
type Connection struct {
	// Server is open to the address that the guest asked for. The caller closes both.
	Guest, Server net.Conn
	// Dial connects to that address again.
	Dial func(context.Context) (net.Conn, error)
	// Permit is asked before a name is served.
	Permit func(name string) bool
}

var errRefused = errors.New("the connection is refused")

// Serve carries HTTPS for a secret's host until the connection or ctx ends. End
// ctx when the secrets change.
//
// Any other connection is left to the caller, who gets all that each end sends.
// After an error, the caller resets it.
func (p *Proxy) Serve(ctx context.Context, conn Connection) (fromGuest, fromServer io.Reader, err error) {
	select {
	case p.connections <- struct{}{}:
		defer func() { <-p.connections }()
	default:
		return nil, nil, errRefused
	}
	hello, guest, upstream := listen(conn.Guest, conn.Server)
	if hello == nil || !mayBeHTTP(hello) {
		return guest, upstream, nil
	}
	address, _ := netip.ParseAddrPort(conn.Server.RemoteAddr().String())
	secrets := p.secretsFor(hello.ServerName, address.Port())
	if len(secrets) == 0 {
		return guest, upstream, nil
	}
	name, _ := policy.Canonical(hello.ServerName)
	if !conn.Permit(name) {
		return nil, nil, errRefused
	}
	leaf, err := p.issuer.issue(name)
	if err != nil {
		return nil, nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	terminate(ctx, guest, leaf, &host{
		name: name, secrets: secrets, places: p.requests, server: &server{name: name, lifetime: ctx, open: conn.Server, dial: conn.Dial},
	})
	return nil, nil, nil
}

func mayBeHTTP(hello *tls.ClientHelloInfo) bool {
	return len(hello.SupportedProtos) == 0 ||
		slices.ContainsFunc(hello.SupportedProtos, func(offered string) bool { return slices.Contains(protocols, offered) })
}
