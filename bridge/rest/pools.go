package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/core/sandbox/pool"

	"github.com/forkd/forkd/bridge/api"
)

type poolInput struct {
	Tag  string `path:"tag"`
	Body api.PoolRequest
}

func (s *server) poolRoutes() {
	registerJSON(s, route{"list-pools", http.MethodGet, "/v1/pools", "List the warm pools", 0}.adminOnly(s),
		func(context.Context, *none) ([]api.Pool, error) {
			return encodeAll(s.Engine.Pool.List(), encodePool), nil
		})
	registerJSON(s, route{"set-pool-size", http.MethodPut, "/v1/pools/{tag}", "Say how many children of a snapshot to keep ready", 0}.adminOnly(s),
		func(_ context.Context, in *poolInput) (api.Pool, error) {
			status, err := s.Engine.Pool.SetSize(in.Tag, in.Body.Size)
			return encodePool(status), err
		})
}

func encodePool(status pool.Status) api.Pool {
	pool := api.Pool{Tag: status.Tag, Size: status.Size, Ready: status.Ready}
	if status.Fault != nil {
		pool.Warning = status.Fault.Error()
	}
	return pool
}
