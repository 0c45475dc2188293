// Package peer carries the calls between nodes: a JSON request, answered by lines of JSON, over mutual TLS.
// Nodes of different releases exchange them during a rolling update.
package peer

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
)

const (
	dialTimeout = 3 * time.Second
	// AskTimeout is for a question that all nodes are asked, so that a silent one holds up little.
	AskTimeout = 5 * time.Second
	askAtOnce  = 256
	// prefix has the version of the protocol.
	prefix = "/peer/v1/"
)

// ErrUnsent is wrapped by the error for a call of which a node has seen nothing.
var ErrUnsent = errors.New("it cannot be reached")

// Endpoint calls the other nodes, and answers them.
type Endpoint struct {
	// TLS admits only the cluster's nodes, and Transport reaches https://ADDRESS of one.
	TLS       *tls.Config
	Transport *http.Transport
	// Routes is for requests that have passed IsFromNode.
	Routes  http.ServeMux
	members *membership.Members
}

// New returns an endpoint without routes.
func New(members *membership.Members) (*Endpoint, error) {
	pair, err := tls.X509KeyPair(members.Keys.Certificate, members.Keys.Key)
	if err != nil {
		return nil, errdefs.Invalid.Errorf("the cluster's certificate is damaged: %w", err)
	}
	trusted := x509.NewCertPool()
	trusted.AddCert(pair.Leaf)
	// Websockets and the proxy take over a connection, which HTTP/2 does not allow.
	dialer := &tls.Dialer{NetDialer: &net.Dialer{Timeout: dialTimeout}, Config: &tls.Config{
		MinVersion: tls.VersionTLS13, NextProtos: []string{"http/1.1"}, Certificates: []tls.Certificate{pair},
		ServerName: membership.ServerName, RootCAs: trusted, ClientCAs: trusted, ClientAuth: tls.RequireAndVerifyClientCert,
	}}
	return &Endpoint{members: members, TLS: dialer.Config, Transport: &http.Transport{
		MaxIdleConns: 4096, MaxIdleConnsPerHost: 256, IdleConnTimeout: time.Minute, DisableCompression: true, ExpectContinueTimeout: time.Second,
		DialTLSContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, address)
			if err != nil {
				return nil, fmt.Errorf("%w: %w", ErrUnsent, err)
			}
			return conn, nil
		},
	}}, nil
}

// IsFromNode reports whether a request came through a listener with an Endpoint's TLS. No other asks for a certificate.
func IsFromNode(r *http.Request) bool { return r.TLS != nil && len(r.TLS.VerifiedChains) > 0 }

// reply is one line of an answer.
type reply struct {
	Value any           `json:"value"`
	Error string        `json:"error,omitempty"`
	Class errdefs.Class `json:"class,omitempty"`
}

// Send writes one line of an answer. It fails once the asker is gone.
type Send func(value any, failure error) error

// Stream serves a verb. A node acts as the administrator, unless serve takes a caller from the request.
func Stream[In any](e *Endpoint, verb string, serve func(context.Context, In, Send)) {
	e.Routes.HandleFunc("POST "+prefix+verb, func(w http.ResponseWriter, r *http.Request) {
		send := func(value any, failure error) error {
			line := reply{Value: value}
			if failure != nil {
				line.Error, line.Class = failure.Error(), errdefs.ClassOf(failure)
			}
			return errors.Join(json.NewEncoder(w).Encode(line), http.NewResponseController(w).Flush())
		}
		var in In
		body, err := io.ReadAll(r.Body) // to the end, or a hang-up would go unnoticed
		if err = errors.Join(err, json.Unmarshal(body, &in)); err != nil {
			_ = send(nil, err)
		} else {
			serve(tenant.As(r.Context(), tenant.Admin), in, send)
		}
	})
}

// Handle serves a verb whose only answer is whether it has succeeded.
func Handle[In any](e *Endpoint, verb string, do func(context.Context, In) error) {
	Stream(e, verb, func(ctx context.Context, in In, send Send) { _ = send(struct{}{}, do(ctx, in)) })
}

// Call is an answer that is being read. End it with Finish or HangUp.
type Call struct {
	HangUp func()
	node   *membership.Node
	lines  *json.Decoder
}

func noAnswer(n *membership.Node, err error) error {
	return errdefs.Unavailable.Errorf("node %s does not answer: %w", n.Name, err)
}

// Open sends a request, and reads the first line of its answer into out. The call ends when the node is lost.
func (e *Endpoint) Open(ctx context.Context, n *membership.Node, verb string, in, out any) (*Call, error) {
	body, err := json.Marshal(in)
	if err != nil {
		return nil, err
	}
	ctx, cancel := e.members.WhileLive(ctx, n)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+n.Address+prefix+verb, bytes.NewReader(body))
	var response *http.Response
	if err == nil {
		response, err = e.Transport.RoundTrip(request) //nolint:bodyclose // HangUp does
	}
	if err != nil {
		cancel()
		return nil, noAnswer(n, err)
	}
	call := &Call{func() { response.Body.Close(); cancel() }, n, json.NewDecoder(response.Body)}
	if err := call.Next(out); err != nil {
		call.Finish()
		return nil, err
	}
	return call, nil
}

// Next reads a line into out, which may be nil. A line can have both a value and an error.
func (c *Call) Next(out any) error {
	line := reply{Value: out}
	if err := c.lines.Decode(&line); err != nil {
		return noAnswer(c.node, err)
	} else if line.Class != "" {
		return line.Class.Errorf("%s", line.Error)
	}
	return nil
}

// Finish waits for the end of the answer, which keeps the connection.
func (c *Call) Finish() {
	c.lines.More()
	c.HangUp()
}

// Ask is for an answer of one line, within AskTimeout.
func (e *Endpoint) Ask(ctx context.Context, n *membership.Node, verb string, in, out any) error {
	ctx, cancel := context.WithTimeout(ctx, AskTimeout)
	defer cancel()
	call, err := e.Open(ctx, n, verb, in, out)
	if err == nil {
		call.Finish()
	}
	return err
}

// Broadcast is Ask of several nodes, each of which catches up by itself if it has not heard.
func (e *Endpoint) Broadcast(ctx context.Context, nodes []*membership.Node, verb string, in any) {
	Each(nodes, func(n *membership.Node) error { return e.Ask(ctx, n, verb, in, nil) })
}

// Each calls do for all the items side by side, and returns the results in their order.
func Each[Item, Result any](items []Item, do func(Item) Result) []Result {
	results := make([]Result, len(items))
	var group errgroup.Group
	group.SetLimit(askAtOnce)
	for i, item := range items {
		group.Go(func() error { results[i] = do(item); return nil })
	}
	_ = group.Wait()
	return results
}
