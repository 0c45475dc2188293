package guest

import (
	"cmp"
	"context"
	"math"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

// Layout is empty if the guest cannot say.
func (c *Client) Layout(ctx context.Context) (*wire.Layout, error) {
	reply, err := c.call(ctx, &wire.Request{Op: &wire.Request_Ping{Ping: &wire.Ping{Layout: true}}})
	if err != nil {
		return nil, err
	}
	return cmp.Or(reply.GetPong().GetLayout(), &wire.Layout{}), nil
}

// FreeBlocks returns the ranges of the disk, among some sorted ones, that the guest had no use for at some moment of the call.
func (c *Client) FreeBlocks(ctx context.Context, among []*wire.Ranges_Range) ([]*wire.Ranges_Range, error) {
	asked := &wire.Ranges{Ranges: among[:min(len(among), wire.MaxRanges)]}
	reply, err := c.call(ctx, &wire.Request{Op: &wire.Request_FreeBlocks{FreeBlocks: asked}})
	free, end := reply.GetRanges().GetRanges(), int64(0)
	for i, each := range free {
		if i >= wire.MaxRanges || each.GetOffset() < end || each.GetLength() <= 0 || each.GetLength() > math.MaxInt64-each.GetOffset() {
			return nil, errdefs.Unavailable.Errorf("the guest's list of free blocks is too long, or out of order")
		}
		end = each.GetOffset() + each.GetLength()
	}
	return free, err
}

// Reclaim has the guest hand its free pages to the VMM from now on. With cache it also frees the file cache that is not in active use.
func (c *Client) Reclaim(ctx context.Context, cache bool) error {
	_, err := c.callPromptly(ctx, &wire.Request{Op: &wire.Request_Reclaim{Reclaim: &wire.Reclaim{Cache: cache}}})
	return err
}

// DropCache is Sync, after which the guest's memory holds no file that is not in use.
func (c *Client) DropCache(ctx context.Context) error {
	_, err := c.call(ctx, &wire.Request{Op: &wire.Request_Sync{Sync: &wire.Sync{DropCache: true}}})
	return err
}
