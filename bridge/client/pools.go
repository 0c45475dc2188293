package client

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
)

// Pools lists the warm pools.
func (c operatorCalls) Pools(ctx context.Context) ([]api.Pool, error) {
	return call[[]api.Pool](ctx, c.transport, http.MethodGet, "/v1/pools", nil)
}

// SetPoolSize says how many children of a snapshot to keep ready. It does not wait for them.
func (c operatorCalls) SetPoolSize(ctx context.Context, tag string, size int) (api.Pool, error) {
	return call[api.Pool](ctx, c.transport, http.MethodPut, "/v1/pools"+segment(tag), api.PoolRequest{Size: size})
}
