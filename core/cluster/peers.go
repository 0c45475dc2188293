package cluster

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/errdefs"
)

const (
	// peerName is in the certificate that all nodes share.
	peerName    = "forkd-node"
	dialTimeout = 3 * time.Second
	// askTimeout is for a question that all nodes are asked, so that a silent one holds up little.
	askTimeout = 5 * time.Second
	askAtOnce  = 256
	// verbs has the version of the protocol between nodes.
	verbs = "/peer/v1/"
)

func newCertificate() (certificate, key []byte, err error) {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	own := &x509.Certificate{
		Subject: pkix.Name{CommonName: peerName}, DNSNames: []string{peerName}, NotBefore: time.Unix(0, 0), NotAfter: time.Now().AddDate(100, 0, 0),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	if certificate, err = x509.CreateCertificate(rand.Reader, own, own, public, private); err == nil {
		key, err = x509.MarshalPKCS8PrivateKey(private)
	}
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), err
}

type peers struct {
	tls       *tls.Config
	transport *http.Transport
}

// ErrUnsent is wrapped by the error for a call of which a node has seen nothing.
var ErrUnsent = errors.New("it cannot be reached")

func newPeers(shared keys) (*peers, error) {
	pair, err := tls.X509KeyPair(shared.Certificate, shared.Key)
	if err != nil {
		return nil, errdefs.Invalid.Errorf("the cluster's certificate is damaged: %w", err)
	}
	trusted := x509.NewCertPool()
	trusted.AddCert(pair.Leaf)
	// Websockets and the proxy take over a connection, which HTTP/2 does not allow.
	p := &peers{tls: &tls.Config{
		MinVersion: tls.VersionTLS13, NextProtos: []string{"http/1.1"}, Certificates: []tls.Certificate{pair},
		ServerName: peerName, RootCAs: trusted, ClientCAs: trusted, ClientAuth: tls.RequireAndVerifyClientCert,
	}}
	dialer := &tls.Dialer{NetDialer: &net.Dialer{Timeout: dialTimeout}, Config: p.tls}
	p.transport = &http.Transport{
		MaxIdleConns: 4096, MaxIdleConnsPerHost: 256, IdleConnTimeout: time.Minute, DisableCompression: true, ExpectContinueTimeout: time.Second,
		DialTLSContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, address)
			if err != nil {
				return nil, fmt.Errorf("%w: %w", ErrUnsent, err)
			}
			return conn, nil
		},
	}
	return p, nil
}

// TLS admits only the cluster's nodes.
func (c *Cluster) TLS() *tls.Config { return c.peers.tls }

// Transport reaches https://ADDRESS of a node.
func (c *Cluster) Transport() http.RoundTripper { return c.peers.transport }

// IsFromNode reports whether a request came through a listener with TLS's configuration. No other asks for a certificate.
func IsFromNode(r *http.Request) bool { return r.TLS != nil && len(r.TLS.VerifiedChains) > 0 }

// Handler serves the calls that nodes make of each other. Its caller has checked IsFromNode.
func (c *Cluster) Handler() http.Handler {
	routes := http.NewServeMux()
	answer(routes, "select", c.answerSelect)
	answer(routes, "renew", c.answerRenew)
	answer(routes, "keep", c.answerKeep)
	answer(routes, "cancel", c.answerCancel)
	answer(routes, "tenant", c.answerTenant)
	answer(routes, "trim", c.answerTrim)
	routes.HandleFunc("POST "+verbs+"start", c.serveStart)
	routes.HandleFunc("POST "+verbs+"events", c.serveEvents)
	return routes
}

// reply is one line of an answer.
type reply[Out any] struct {
	Value Out           `json:"value"`
	Error string        `json:"error,omitempty"`
	Class errdefs.Class `json:"class,omitempty"`
}

func say[Out any](w http.ResponseWriter, value Out, failure error) error {
	line := reply[Out]{Value: value}
	if failure != nil {
		line.Error, line.Class = failure.Error(), errdefs.ClassOf(failure)
	}
	if err := json.NewEncoder(w).Encode(line); err != nil {
		return err
	}
	return http.NewResponseController(w).Flush()
}

// hear reads to the end, or a hang-up would go unnoticed.
func hear(r *http.Request, into any) error {
	var body bytes.Buffer
	if _, err := body.ReadFrom(r.Body); err != nil {
		return err
	}
	return json.Unmarshal(body.Bytes(), into)
}

func answer[In, Out any](routes *http.ServeMux, verb string, handle func(context.Context, In) (Out, error)) {
	routes.HandleFunc("POST "+verbs+verb, func(w http.ResponseWriter, r *http.Request) {
		var in In
		var out Out
		err := hear(r, &in)
		if err == nil {
			out, err = handle(r.Context(), in)
		}
		_ = say(w, out, err) // the asker may be gone
	})
}

// call is an answer that is being read.
type call struct {
	node   *Node
	lines  *json.Decoder
	hangUp func()
}

func silence(n *Node, err error) error {
	return errdefs.Unavailable.Errorf("node %s does not answer: %w", n.Name, err)
}

func (c *Cluster) call(ctx context.Context, n *Node, verb string, in any) (*call, error) {
	body, err := json.Marshal(in)
	if err != nil {
		return nil, err
	}
	ctx, cancel := c.WhileThere(ctx, n)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+n.Address+verbs+verb, bytes.NewReader(body))
	var response *http.Response
	if err == nil {
		response, err = c.peers.transport.RoundTrip(request) //nolint:bodyclose // hangUp does
	}
	if err != nil {
		cancel()
		return nil, silence(n, err)
	}
	return &call{n, json.NewDecoder(response.Body), func() { response.Body.Close(); cancel() }}, nil
}

func next[Out any](from *call) (Out, error) {
	var line reply[Out]
	if err := from.lines.Decode(&line); err != nil {
		return line.Value, silence(from.node, err)
	} else if line.Class != "" {
		return line.Value, line.Class.Errorf("%s", line.Error)
	}
	return line.Value, nil
}

func ask[Out any](ctx context.Context, c *Cluster, n *Node, verb string, in any) (out Out, err error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	return askAndWait[Out](ctx, c, n, verb, in)
}

func askAndWait[Out any](ctx context.Context, c *Cluster, n *Node, verb string, in any) (out Out, err error) {
	asked, err := c.call(ctx, n, verb, in)
	if err != nil {
		return out, err
	}
	defer asked.hangUp()
	defer asked.lines.More() // reads to the end, which keeps the connection
	return next[Out](asked)
}

// each calls do for all the items side by side, and returns the results in their order.
func each[Item, Result any](items []Item, do func(Item) Result) []Result {
	results := make([]Result, len(items))
	var group errgroup.Group
	group.SetLimit(askAtOnce)
	for i, item := range items {
		group.Go(func() error { results[i] = do(item); return nil })
	}
	_ = group.Wait()
	return results
}

// gather returns all that each node gives.
func gather[Item any](nodes []*Node, from func(*Node) []Item) []Item {
	return slices.Concat(each(nodes, from)...)
}

// tell is ask of several nodes, each of which catches up by itself if it has not heard.
func (c *Cluster) tell(ctx context.Context, nodes []*Node, verb string, in any) {
	each(nodes, func(n *Node) error {
		_, err := ask[none](ctx, c, n, verb, in)
		return err
	})
}

type none struct{}
