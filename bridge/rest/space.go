package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/engine/space"
)

func addSpaceRoutes(m *mux, e *engine.Engine) {
	registerJSON(m, route{"usage", http.MethodGet, "/v1/usage", "What takes the space in this host's data directory", 0}.with(m, adminOnly),
		func(ctx context.Context, _ *none) (api.DiskUsage, error) {
			usage, err := e.Space.Usage(ctx)
			return api.DiskUsage{
				Items: encodeAll(usage.Items, encodeDiskItem), TotalBytes: usage.TotalBytes, FreeableBytes: usage.FreeableBytes, FreeBytes: usage.FreeBytes,
			}, err
		})
	registerJSON(m, route{"prune", http.MethodPost, "/v1/prune", "Free what nothing on this host needs", 0}.with(m, adminOnly),
		func(ctx context.Context, in *body[api.PruneRequest]) (api.Pruned, error) {
			pruned, err := e.Space.Prune(ctx, in.Body.DryRun)
			reply := api.Pruned{Items: encodeAll(pruned.Items, encodeDiskItem), FreedBytes: pruned.Bytes}
			if pruned.IsBuilding {
				reply.Warning = "a build is running, so images, build steps and uploads were left"
			}
			return reply, err
		})
	registerJSON(m, route{"gc", http.MethodPost, "/v1/gc", "Remove from a store what no snapshot or stored sandbox needs", 0}.with(m, adminOnly),
		func(ctx context.Context, in *body[api.CollectRequest]) (api.Collected, error) {
			store, err := decodeStore(e, in.Body.URL, in.Body.Access)
			if err != nil {
				return api.Collected{}, err
			}
			collected, err := e.Collect(ctx, store, in.Body.DryRun)
			reply := api.Collected{Names: collected.Names, Objects: collected.Objects, FreedBytes: collected.Bytes, KeptBytes: collected.KeptBytes}
			if collected.IsRegistry {
				reply.Warning = "only the registry's own garbage collection can free the blobs that no tag needs"
			}
			return reply, err
		})
}

func encodeDiskItem(item space.Item) api.DiskItem {
	return api.DiskItem{Kind: string(item.Kind), Name: item.Name, Tenant: item.Tenant, Size: api.Size(item.Size), Freeable: item.Freeable}
}
