package guest

import (
	"context"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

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
