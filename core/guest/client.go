// Package guest is the host's side of the channel to forkd-agent. Everything
// that comes from the guest is untrusted and bounded.
package guest

import (
	"context"

	"github.com/forkd/forkd/core/errdefs"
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

// Mount makes these the guest's only volumes. Their calls wait for Exchange.
func (c *Client) Mount(ctx context.Context, mounts *wire.Mounts) error {
	_, err := c.callPromptly(ctx, &wire.Request{Op: &wire.Request_Mounts{Mounts: mounts}})
	return err
}

// Exchange hands the guest answers, and returns the calls that still have none. With wait, it waits for one.
func (c *Client) Exchange(ctx context.Context, answers []*wire.VolumeAnswer, wait bool) (*wire.VolumeCalls, error) {
	reply, err := c.call(ctx, &wire.Request{Op: &wire.Request_Exchange{Exchange: &wire.Exchange{Answers: answers, Wait: wait}}})
	if err == nil && len(reply.GetCalls().GetCalls()) > wire.MaxVolumeCalls {
		return nil, errdefs.Unavailable.Errorf("the guest sent over %d calls to its volumes at once", wire.MaxVolumeCalls)
	}
	return reply.GetCalls(), err
}

// FlushVolumes has the guest write out what was changed through shared mappings.
func (c *Client) FlushVolumes(ctx context.Context) error {
	_, err := c.call(ctx, &wire.Request{Op: &wire.Request_FlushVolumes{FlushVolumes: &wire.FlushVolumes{}}})
	return err
}

// Outbox drops the items that are taken, and returns the others, the oldest first.
func (c *Client) Outbox(ctx context.Context, taken ...string) (items []*wire.OutboxItem, err error) {
	for more := true; more; {
		reply, err := c.callPromptly(ctx, &wire.Request{Op: &wire.Request_Outbox{Outbox: &wire.Outbox{Taken: taken, Skip: uint32(len(items))}}})
		if err != nil {
			return nil, err
		}
		for _, item := range reply.GetQueued().GetItems() {
			if err := item.Check(); err != nil {
				return nil, errdefs.Unavailable.Errorf("the guest's outbox is malformed: %w", err)
			} else if items = append(items, item); len(items) > wire.MaxQueued {
				return nil, errdefs.Unavailable.Errorf("the guest's outbox has over %d items", wire.MaxQueued)
			}
		}
		more = reply.GetQueued().GetMore() && len(reply.GetQueued().GetItems()) > 0
	}
	return items, nil
}

// AwaitAsks returns the guest's open asks, once they are not those that are known.
func (c *Client) AwaitAsks(ctx context.Context, known []uint64) ([]*wire.Ask, error) {
	reply, err := c.call(ctx, &wire.Request{Op: &wire.Request_Attend{Attend: &wire.Attend{Known: known, Wait: true}}})
	if len(reply.GetAsks().GetAsks()) > wire.MaxAsks {
		return nil, errdefs.Unavailable.Errorf("the guest sent over %d asks at once", wire.MaxAsks)
	}
	return reply.GetAsks().GetAsks(), err
}

// Answer is safe to repeat.
func (c *Client) Answer(ctx context.Context, answers ...*wire.Answer) error {
	_, err := c.callPromptly(ctx, &wire.Request{Op: &wire.Request_Attend{Attend: &wire.Attend{Answers: answers}}})
	return err
}
