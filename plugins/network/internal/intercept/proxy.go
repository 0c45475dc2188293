// Package intercept puts a sandbox's secrets into its HTTPS requests, outside
// the guest. A network backend hands it the connections that may be for a
// secret's host. Nothing here logs, since any text from a server may hold a value.
package intercept

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/netip"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/netpolicy"
	"github.com/forkd/forkd/core/plugin/network"
)

// These bound one sandbox's connections that are being read or terminated, and the requests on all of them.
const maxConnections, maxRequests = 256, 256

type dialer = func(context.Context) (net.Conn, error)

type secret struct {
	placeholder, value, header string
	hosts                      []netpolicy.Entry
}

// Proxy serves one sandbox's secrets.
type Proxy struct {
	issuer  *issuer
	secrets []secret
	// These have a place for each that is allowed.
	connections, requests chan struct{}
}

// New needs no authority if there are no secrets.
func New(authority *network.Authority, secrets []*network.Secret) (*Proxy, error) {
	p := &Proxy{connections: make(chan struct{}, maxConnections), requests: make(chan struct{}, maxRequests)}
	for _, given := range secrets {
		if given.GetPlaceholder() == "" || given.GetValue() == "" {
			return nil, errdefs.Invalid.Errorf("the secret %.60q lacks a placeholder or a value", given.GetName())
		}
		s := secret{placeholder: given.GetPlaceholder(), value: given.GetValue(), header: given.GetHeader()}
		for _, host := range given.GetHosts() {
			entry, err := netpolicy.ParseEntry(host)
			if err != nil || entry.Host == "" {
				return nil, errdefs.Invalid.Errorf("the secret %.60q has the host %.100q, which is not a name", given.GetName(), host)
			}
			s.hosts = append(s.hosts, entry)
		}
		p.secrets = append(p.secrets, s)
	}
	if len(secrets) > 0 {
		var err error
		if p.issuer, err = newIssuer(authority); err != nil {
			return nil, errdefs.Invalid.Errorf("the certificate authority for secrets: %w", err)
		}
	}
	return p, nil
}

// Covers reports whether some secret is for this host and port.
func (p *Proxy) Covers(name string, port uint16) bool { return len(p.secretsFor(name, port)) > 0 }

func (p *Proxy) secretsFor(name string, port uint16) (secrets []secret) {
	for _, s := range p.secrets {
		if slices.ContainsFunc(s.hosts, func(host netpolicy.Entry) bool { return host.Covers(name, port) }) {
			secrets = append(secrets, s)
		}
	}
	return secrets
}

// Serve carries one connection until it or ctx ends, and closes it. End ctx
// when the secrets change. dial connects to the address that the guest asked
// for, perhaps more than once, and its RemoteAddr gives the port.
//
// All but HTTPS to a secret's host passes through untouched.
func (p *Proxy) Serve(ctx context.Context, guest net.Conn, dial func(context.Context) (net.Conn, error)) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer guest.Close()
	defer context.AfterFunc(ctx, func() { abort(guest) })()
	select {
	case p.connections <- struct{}{}:
	default:
		abort(guest)
		return
	}
	fromGuest, fromServer := p.examine(ctx, guest, dial)
	<-p.connections
	if fromServer != nil {
		splice(fromGuest, fromServer)
	}
}

// examine serves a connection that is for a secret's host, and returns the two ends of any other.
func (p *Proxy) examine(ctx context.Context, guest net.Conn, dial dialer) (fromGuest, fromServer *replayed) {
	open, err := dial(ctx)
	if err != nil {
		abort(guest)
		return nil, nil
	}
	context.AfterFunc(ctx, func() { open.Close() })
	hello, fromGuest, fromServer := listen(guest, open)
	if hello == nil || !mayBeHTTP(hello) {
		return fromGuest, fromServer
	}
	address, _ := netip.ParseAddrPort(open.RemoteAddr().String())
	secrets := p.secretsFor(hello.ServerName, address.Port())
	if len(secrets) == 0 {
		return fromGuest, fromServer
	}
	name, _ := netpolicy.Canonical(hello.ServerName)
	if leaf, err := p.issuer.issue(name); err == nil {
		terminate(ctx, fromGuest, leaf, &host{
			name: name, secrets: secrets, places: p.requests, server: &server{name: name, lifetime: ctx, open: open, dial: dial},
		})
	}
	return nil, nil
}

func mayBeHTTP(hello *tls.ClientHelloInfo) bool {
	return len(hello.SupportedProtos) == 0 ||
		slices.ContainsFunc(hello.SupportedProtos, func(offered string) bool { return slices.Contains(protocols, offered) })
}

// abort resets a connection if it can, so that its peer does not take what it has for the whole.
func abort(conn net.Conn) {
	switch conn := conn.(type) {
	case interface{ Reset() }:
		conn.Reset()
	case *net.TCPConn:
		_ = conn.SetLinger(0)
	}
	conn.Close()
}

// splice copies both ways, and passes on the end of each direction.
func splice(a, b *replayed) {
	pour := func(to, from *replayed) {
		_, err := io.Copy(to.Conn, from)
		if half, ok := to.Conn.(interface{ CloseWrite() error }); err != nil || !ok || half.CloseWrite() != nil {
			abort(a.Conn)
			abort(b.Conn)
		}
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		pour(a, b)
	}()
	pour(b, a)
	<-done
}
