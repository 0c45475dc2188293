package client

import (
	"context"
	"fmt"
	"io"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/internal/wsconn"
)

// Publish makes the daemon's host listen for a guest's port.
func (c *Client) Publish(ctx context.Context, id string, request api.PortRequest) (api.Port, error) {
	return call[api.Port](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/ports", request)
}

// Ports lists those that are published.
func (c *Client) Ports(ctx context.Context, id string) ([]api.Port, error) {
	return call[[]api.Port](ctx, c.transport, http.MethodGet, sandboxes+segment(id)+"/ports", nil)
}

// Unpublish also ends the port's connections.
func (c *Client) Unpublish(ctx context.Context, id string, port int) error {
	return c.transport.do(ctx, http.MethodDelete, fmt.Sprintf("/v1/sandboxes%s/ports/%d", segment(id), port), nil)
}

// Tunnel is a TCP connection to a guest, through the daemon.
type Tunnel interface {
	io.ReadWriteCloser
	// CloseWrite tells the guest's server that nothing more will come.
	CloseWrite() error
}

// Dial connects to a guest's port, which need not be published. The tunnel ends with ctx.
func (c *Client) Dial(ctx context.Context, id string, port int) (Tunnel, error) {
	conn, err := c.transport.dial(ctx, fmt.Sprintf("/v1/sandboxes%s/ports/%d/connect", segment(id), port))
	if err != nil {
		return nil, err
	}
	return &wsconn.Pipe{Conn: conn}, nil
}
