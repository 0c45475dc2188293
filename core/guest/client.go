// Package guest is the host's side of the channel to forkd-agent. Everything
// that comes from the guest is untrusted and bounded.
package guest

import (
	"context"

	"github.com/forkd/forkd/core/guest/wire"
)

// Client talks to one guest. It is safe for concurrent use.
type Client struct {
	*channel
	jobs
	files
}

// NewClient returns a client that has not connected yet.
func NewClient(dial Dialer) *Client {
	c := &channel{dial: dial, turn: make(chan struct{}, 1), stopDialling: func() {}}
	c.closed, c.close = context.WithCancelCause(context.Background())
	c.unparked, c.unpark = context.WithCancelCause(context.Background())
	return &Client{c, jobs{c}, files{jobs{c}}}
}

// Survey is Ping that also asks whether the guest is busy.
func (c *Client) Survey(ctx context.Context) (*wire.Pong, error) {
	reply, err := c.callPromptly(ctx, &wire.Request{Op: &wire.Request_Ping{Ping: &wire.Ping{Busy: true}}})
	return reply.GetPong(), err
}

// Usage measures the guest's CPUs, memory and disk, as it sees them.
func (c *Client) Usage(ctx context.Context) (*wire.Usage, error) {
	reply, err := c.callPromptly(ctx, &wire.Request{Op: &wire.Request_Ping{Ping: &wire.Ping{Usage: true}}})
	return reply.GetPong().GetUsage(), err
}

// Sync flushes the guest's file systems to its disk.
func (c *Client) Sync(ctx context.Context) error {
	_, err := c.call(ctx, &wire.Request{Op: &wire.Request_Sync{Sync: &wire.Sync{}}})
	return err
}
