package guest

import (
	"context"
	"errors"
)

// errParked means that the guest was put on disk, and may wake behind another client.
var errParked = errors.New("the guest is paused")

// Park closes the client, and lets its calls in flight wait for Unpark.
func (c *channel) Park() { c.close(errParked) }

// Unpark passes the waiting calls on to the woken guest's client. Call it or Evict once.
func (c *channel) Unpark(successor *Client) {
	c.successor = successor.channel
	successor.noteFinished(c.takeFinished()...)
	c.unpark(nil)
}

// Evict ends the waiting calls with cause.
func (c *channel) Evict(cause error) { c.unpark(cause) }

func (c *channel) awaitSuccessor(ctx context.Context) (*channel, error) {
	select {
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case <-c.unparked.Done():
	}
	if c.successor == nil {
		return nil, context.Cause(c.unparked)
	}
	return c.successor, nil
}

// latest returns the client that the guest is behind now.
func (c *channel) latest() *channel {
	for c.unparked.Err() != nil && c.successor != nil {
		c = c.successor
	}
	return c
}
