package guest

import (
	"context"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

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
