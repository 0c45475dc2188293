package client

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
)

// Nodes lists a cluster's nodes. A host that is alone has none.
func (c operatorCalls) Nodes(ctx context.Context) ([]api.Node, error) {
	return call[[]api.Node](ctx, c.transport, http.MethodGet, "/v1/nodes", nil)
}

// Drain hands the sandboxes of the node that answers to other nodes.
func (c operatorCalls) Drain(ctx context.Context, request api.DrainRequest) (api.DrainResult, error) {
	return call[api.DrainResult](ctx, c.transport, http.MethodPost, "/v1/daemon/drain", request)
}
