// Package client calls a forkd daemon. A refusal is an *api.Error, whose class errors.Is can test.
package client

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strings"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

// Client is safe for concurrent use. It sets no time limit of its own.
type Client struct {
	transport *transport
	operatorCalls
	volumeCalls
	workspaceCalls
}

// Client declares the calls on sandboxes and snapshots itself, and takes the others from these.
type (
	operatorCalls  struct{ transport *transport }
	volumeCalls    struct{ transport *transport }
	workspaceCalls struct{ transport *transport }
)

// New returns a client of the daemon at address, such as "http://127.0.0.1:8889".
// If FORKD_CA_CERT names a PEM file, that alone is trusted for https.
func New(address, token string) (*Client, error) {
	parsed, err := url.Parse(address)
	if err != nil || (parsed.Scheme != "http" && parsed.Scheme != "https") || parsed.Host == "" {
		return nil, errdefs.Invalid.Errorf("the daemon's URL %q is not like http://127.0.0.1:8889", address)
	}
	pooled := http.DefaultTransport.(*http.Transport).Clone()
	pooled.MaxIdleConnsPerHost = pooled.MaxIdleConns
	if pooled.TLSClientConfig, err = trust(os.Getenv("FORKD_CA_CERT")); err != nil {
		return nil, err
	}
	t := &transport{url: strings.TrimRight(address, "/"), token: token, http: &http.Client{Transport: pooled}, tls: pooled.TLSClientConfig.Clone()}
	return &Client{t, operatorCalls{t}, volumeCalls{t}, workspaceCalls{t}}, nil
}

func trust(file string) (*tls.Config, error) {
	if file == "" {
		return &tls.Config{}, nil
	}
	certificates, err := os.ReadFile(file)
	roots := x509.NewCertPool()
	if err != nil {
		return nil, errdefs.Invalid.Errorf("FORKD_CA_CERT: %w", err)
	} else if !roots.AppendCertsFromPEM(bytes.TrimPrefix(certificates, []byte("\ufeff"))) {
		return nil, errdefs.Invalid.Errorf("FORKD_CA_CERT: %s holds no certificate in PEM form", file)
	}
	return &tls.Config{RootCAs: roots}, nil
}

// URL returns the daemon's address.
func (c *Client) URL() string { return c.transport.url }

// E2BEnv returns the variables, as NAME=value, that point E2B's SDKs at the daemon with the client's token.
func (c *Client) E2BEnv() []string {
	return []string{"E2B_API_URL=" + c.transport.url, "E2B_SANDBOX_URL=" + c.transport.url, "E2B_API_KEY=" + api.E2BKey(c.transport.token)}
}

// IsLoopback reports whether a host, or host:port, can only be this machine.
func IsLoopback(host string) bool {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	address, err := netip.ParseAddr(strings.Trim(host, "[]"))
	return strings.EqualFold(host, "localhost") || (err == nil && address.IsLoopback())
}

// segment keeps a name inside its part of a path.
func segment(name string) string {
	if strings.Trim(name, ".") == "" {
		name += " " // so that it is refused as a name, and not read as a step up
	}
	return "/" + url.PathEscape(name)
}

const snapshots, sandboxes = "/v1/snapshots", "/v1/sandboxes"

// Health needs no token.
func (c *Client) Health(ctx context.Context) (api.Health, error) {
	return call[api.Health](ctx, c.transport, http.MethodGet, "/healthz", nil)
}

// Version returns the daemon's version.
func (c *Client) Version(ctx context.Context) (api.Version, error) {
	return call[api.Version](ctx, c.transport, http.MethodGet, "/version", nil)
}

// DashboardURL returns a link that signs a browser in with the client's token, once.
func (c *Client) DashboardURL(ctx context.Context) (string, error) {
	link, err := call[api.DashboardLink](ctx, c.transport, http.MethodPost, "/v1/dashboard/links", nil)
	return c.transport.url + link.Path, err
}

// StopDaemon asks the daemon to stop, and does not wait for that.
func (c *Client) StopDaemon(ctx context.Context) error {
	return c.transport.do(ctx, http.MethodPost, "/v1/daemon/stop", nil)
}
