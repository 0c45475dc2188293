package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/sandbox/pool"
)

func addPoolRoutes(m *mux, pools *pool.Pool) {
	registerJSON(m, route{"list-pools", http.MethodGet, "/v1/pools", "List the warm pools", 0}.adminOnly(m),
		func(context.Context, *none) ([]api.Pool, error) {
			return encodeAll(pools.List(), encodePool), nil
		})
	registerJSON(m, route{"set-pool-size", http.MethodPut, "/v1/pools/{tag}", "Say how many children of a snapshot to keep ready", 0}.adminOnly(m),
		func(_ context.Context, in *snapshotCall[api.PoolRequest]) (api.Pool, error) {
			status, err := pools.SetSize(in.Tag, in.Body.Size)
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
