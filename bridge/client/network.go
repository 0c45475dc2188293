package client

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
)

// Denials lists what a sandbox's network policy has refused lately, oldest first.
func (c *Client) Denials(ctx context.Context, id string) ([]api.Denial, error) {
	return call[[]api.Denial](ctx, c.transport, http.MethodGet, sandboxes+segment(id)+"/network/denials", nil)
}
