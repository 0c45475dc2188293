package client

import (
	"context"
	"net/http"
	"net/url"

	"github.com/forkd/forkd/bridge/api"
)

// Diff lists what a sandbox has changed on its disk.
func (c *Client) Diff(ctx context.Context, id string, options api.DiffOptions) ([]api.Change, error) {
	query := url.Values{"path": {options.Path}, "against": {options.Against}, "exclude": options.Exclude}
	return call[[]api.Change](ctx, c.transport, http.MethodGet, sandboxes+segment(id)+"/diff?"+query.Encode(), nil)
}

// Merge takes another sandbox's changes to a directory: all, or none and an *api.Error with Conflicts.
func (c *Client) Merge(ctx context.Context, id string, request api.MergeRequest) (api.MergeResult, error) {
	return call[api.MergeResult](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/merge", request)
}
