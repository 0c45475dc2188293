package intercept

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	vault "github.com/forkd/forkd/core/egress/secret"
	"github.com/forkd/forkd/core/plugin/network"
)

const value, otherValue = "sk-5fd1/c0ffee+77", "tok-0123456789"

var (
	placeholder, otherPlaceholder = vault.Placeholder("KEY"), vault.Placeholder("OTHER")
	// public stands for the authorities that the host trusts.
	public *network.Authority
)

func open(dir string) ([]*network.Secret, *network.Authority) {
	v := vault.NewVault(dir)
	set, err := v.Seal(map[string]vault.Plain{
		"KEY":   {Value: value, Hosts: []string{"api.test", "port.test:1"}},
		"OTHER": {Value: otherValue, Hosts: []string{"*.other.test"}},
	})
	if err != nil {
		panic(err)
	}
	secrets, authority, err := v.Open(set)
	if err != nil {
		panic(err)
	}
	return secrets, authority
}

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "intercept")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	_, public = open(dir)
	roots := filepath.Join(dir, "roots.pem")
	if os.WriteFile(roots, public.GetCertPem(), 0o600) != nil || os.Setenv("SSL_CERT_FILE", roots) != nil {
		panic("cannot set the roots")
	}
	m.Run()
}

// rig is a proxy between the test and one server on loopback, whatever name is asked for.
type rig struct {
	t         *testing.T
	authority *network.Authority
	address   string
	guestTLS  *tls.Config
	client    *http.Client
	stop      context.CancelFunc
}

// serveTLS gives a certificate for the name that is asked for, or else for the given one.
func serveTLS(t *testing.T, authority *network.Authority, name string, handler http.HandlerFunc) string {
	issuer, err := newIssuer(authority)
	require.NoError(t, err)
	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog = noLog
	server.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1", "imap"}, GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		if name != "" {
			hello.ServerName = name
		}
		leaf, err := issuer.issue(hello.ServerName)
		return &leaf, err
	}}
	server.StartTLS()
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

func accept(t *testing.T, serve func(net.Conn)) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var serving sync.WaitGroup
	serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			serving.Go(func() { serve(conn) })
		}
	})
	t.Cleanup(func() {
		listener.Close()
		serving.Wait()
	})
	return listener.Addr().String()
}

func splice(a, b net.Conn, fromA, fromB io.Reader) {
	var both sync.WaitGroup
	for to, from := range map[net.Conn]io.Reader{a: fromB, b: fromA} {
		both.Go(func() {
			_, _ = io.Copy(to, from)
			_ = to.(*net.TCPConn).CloseWrite()
		})
	}
	both.Wait()
}

func newRig(t *testing.T, server string) *rig {
	secrets, authority := open(t.TempDir())
	proxy, err := New(authority, secrets)
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	r := &rig{t: t, authority: authority, stop: stop, guestTLS: &tls.Config{RootCAs: x509.NewCertPool()}}
	r.guestTLS.RootCAs.AppendCertsFromPEM(authority.GetCertPem())
	r.guestTLS.RootCAs.AppendCertsFromPEM(public.GetCertPem())
	r.address = accept(t, func(guest net.Conn) {
		defer guest.Close()
		dial := func(context.Context) (net.Conn, error) { return net.Dial("tcp", server) }
		upstream, err := dial(ctx)
		if err != nil {
			return
		}
		defer upstream.Close()
		defer context.AfterFunc(ctx, func() { _, _ = guest.Close(), upstream.Close() })()
		fromGuest, fromServer, _ := proxy.Serve(ctx, Connection{guest, upstream, dial, func(name string) bool { return name != "denied.other.test" }})
		if fromGuest != nil {
			splice(guest, upstream, fromGuest, fromServer)
		}
	})
	r.client = &http.Client{
		Transport: &http.Transport{
			TLSClientConfig: r.guestTLS,
			DialContext:     func(context.Context, string, string) (net.Conn, error) { return net.Dial("tcp", r.address) },
		},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return r
}

func rigFor(t *testing.T, handler http.HandlerFunc) *rig {
	return newRig(t, serveTLS(t, public, "", handler))
}

// request carries both placeholders.
func (r *rig) request(method, url string, body io.Reader) *http.Request {
	request, err := http.NewRequest(method, url, body)
	require.NoError(r.t, err)
	request.Header.Set("Authorization", "Bearer "+placeholder)
	request.Header.Set("X-Other", otherPlaceholder)
	return request
}

type answer struct {
	*http.Response
	body string
}

func (r *rig) do(request *http.Request) answer {
	reply, err := r.client.Do(request)
	require.NoError(r.t, err)
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	require.NoError(r.t, err)
	return answer{reply, string(body)}
}

func (r *rig) dialTLS(name string, protocols ...string) *tls.Conn {
	conn, err := tls.Dial("tcp", r.address, &tls.Config{RootCAs: r.guestTLS.RootCAs, ServerName: name, NextProtos: protocols})
	require.NoError(r.t, err)
	r.t.Cleanup(func() { conn.Close() })
	return conn
}
