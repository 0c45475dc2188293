package client

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
)

// Outbox lists the actions that a sandbox has released, and then those that it has queued.
func (c *Client) Outbox(ctx context.Context, id string) ([]api.OutboxItem, error) {
	return call[[]api.OutboxItem](ctx, c.transport, http.MethodGet, sandboxes+segment(id)+"/outbox", nil)
}

// ReleaseOutbox carries out queued actions, under the sandbox's network policy.
func (c *Client) ReleaseOutbox(ctx context.Context, id string, request api.ReleaseRequest) ([]api.OutboxItem, error) {
	return call[[]api.OutboxItem](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/outbox/release", request)
}
