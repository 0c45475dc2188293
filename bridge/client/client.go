// Package client calls a forkd daemon. A refusal is an *api.Error, whose class errors.Is can test.
package client

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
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
	url, token string
	http       *http.Client
	// tls is for websockets, which must not offer HTTP/2.
	tls *tls.Config
}

// New returns a client of the daemon at address, such as "http://127.0.0.1:8889".
// If FORKD_CA_CERT names a PEM file, that alone is trusted for https.
func New(address, token string) (*Client, error) {
	parsed, err := url.Parse(address)
	if err != nil || (parsed.Scheme != "http" && parsed.Scheme != "https") || parsed.Host == "" {
		return nil, errdefs.Invalid.Errorf("the daemon's URL %q is not like http://127.0.0.1:8889", address)
	}
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost = transport.MaxIdleConns
	if transport.TLSClientConfig, err = trust(os.Getenv("FORKD_CA_CERT")); err != nil {
		return nil, err
	}
	return &Client{url: strings.TrimRight(address, "/"), token: token, http: &http.Client{Transport: transport}, tls: transport.TLSClientConfig.Clone()}, nil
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
func (c *Client) URL() string { return c.url }

// E2BEnv returns the variables, as NAME=value, that point E2B's SDKs at the daemon with the client's token.
func (c *Client) E2BEnv() []string {
	return []string{"E2B_API_URL=" + c.url, "E2B_SANDBOX_URL=" + c.url, "E2B_API_KEY=" + api.E2BKey(c.token)}
}

// IsLoopback reports whether a host, or host:port, can only be this machine.
func IsLoopback(host string) bool {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	address, err := netip.ParseAddr(strings.Trim(host, "[]"))
	return strings.EqualFold(host, "localhost") || (err == nil && address.IsLoopback())
}

func (c *Client) send(ctx context.Context, method, path string, body io.Reader) (*http.Response, error) {
	return c.sendWith(ctx, method, path, nil, body)
}

func (c *Client) sendWith(ctx context.Context, method, path string, header http.Header, body io.Reader) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.url+path, body)
	if err != nil {
		return nil, err
	}
	maps.Copy(request.Header, header)
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := c.http.Do(request)
	if err != nil {
		return nil, c.unreachable(err)
	}
	if response.StatusCode < http.StatusMultipleChoices {
		return response, nil
	}
	return nil, c.refusal(response)
}

// maxRefusalBytes has room for all the conflicts of a merge.
const maxRefusalBytes = 128 << 20

func (c *Client) refusal(response *http.Response) error {
	defer response.Body.Close()
	failure := &api.Error{Status: response.StatusCode}
	if json.NewDecoder(io.LimitReader(response.Body, maxRefusalBytes)).Decode(failure) != nil || failure.Message == "" {
		failure.Code, failure.Message = errdefs.Internal, fmt.Sprintf("%s answered %s: is it a forkd daemon?", c.url, response.Status)
		if response.StatusCode == http.StatusBadRequest && strings.HasPrefix(c.url, "http:") {
			failure.Message += " If it has TLS, its URL starts with https://"
		}
	}
	return failure
}

func (c *Client) unreachable(err error) error {
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err
	}
	if errors.As(err, new(*tls.CertificateVerificationError)) {
		return errdefs.Invalid.Errorf("the daemon at %s is not trusted (FORKD_CA_CERT names a PEM file to trust): %w", c.url, err)
	}
	return errdefs.Unavailable.Errorf("the daemon at %s does not answer: %w", c.url, lostReply{err})
}

type empty struct{}

func call[Reply any](ctx context.Context, c *Client, method, path string, request any) (reply Reply, err error) {
	body, err := encode(request)
	if err != nil {
		return reply, err
	}
	return exchange[Reply](ctx, c, method, path, nil, bytes.NewReader(body))
}

func exchange[Reply any](ctx context.Context, c *Client, method, path string, header http.Header, body io.Reader) (reply Reply, err error) {
	response, err := c.sendWith(ctx, method, path, header, body)
	if err != nil {
		return reply, err
	}
	defer response.Body.Close()
	return decode[Reply](c, response)
}

func encode(request any) ([]byte, error) {
	if request == nil {
		return nil, nil
	}
	var body bytes.Buffer
	encoder := json.NewEncoder(&body)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(request)
	return body.Bytes(), err
}

func decode[Reply any](c *Client, response *http.Response) (reply Reply, err error) {
	if _, ignored := any(reply).(empty); ignored {
		return reply, nil
	}
	body, err := io.ReadAll(response.Body)
	if err != nil {
		err = lostReply{err}
	} else if err = json.Unmarshal(body, &reply); err == nil {
		return reply, nil
	}
	return reply, fmt.Errorf("reading the reply of %s: %w", c.url, err)
}

func (c *Client) do(ctx context.Context, method, path string) error {
	_, err := call[empty](ctx, c, method, path, nil)
	return err
}

// segment keeps a name inside its part of a path.
func segment(name string) string {
	if strings.Trim(name, ".") == "" {
		name += " " // so that it is refused as a name, and not read as a step up
	}
	return "/" + url.PathEscape(name)
}
