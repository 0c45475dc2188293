package rest

import (
	"context"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/engine"
)

const (
	packPath, unpackPath = "/v1/snapshots/{tag}/pack", "/v1/snapshots/unpack"
	packType             = "application/zstd"
)

type packHandlers struct{ engine *engine.Engine }

func (h packHandlers) addRoutes(m *mux) {
	register(m, route{"pack", http.MethodGet, packPath, "A snapshot with its whole chain, as one file", 0}, h.pack)
	registerJSON(m, route{"unpack", http.MethodPost, unpackPath, "Add the snapshot of a pack", http.StatusCreated}.streamed(m), h.unpack)
	paths, stream := m.api.OpenAPI().Paths, m.streamOf(packType, nil)
	paths[packPath].Get.Responses["200"].Content = stream
	paths[unpackPath].Post.RequestBody = &huma.RequestBody{Required: true, Content: stream}
}

func (h packHandlers) pack(ctx context.Context, in *snapshotInput) (*huma.StreamResponse, error) {
	snapshots := h.engine.Snapshots
	manifest, err := snapshots.Acquire(ctx, in.Tag)
	if err != nil {
		return nil, err
	}
	return download(packType, func(reply *server.LateReply) error {
		defer snapshots.Release(ctx, manifest.Ref())
		return snapshots.Transfers.Pack(ctx, manifest, reply)
	}), nil
}

type unpackInput struct {
	Tag     string `query:"tag" doc:"Default: the tag that it was packed with"`
	Replace bool   `query:"replace" doc:"Take the tag from a snapshot that has it, once the pack has proved good"`
	rawRequest
}

func (h packHandlers) unpack(ctx context.Context, in *unpackInput) (api.Snapshot, error) {
	if err := h.engine.CheckUnpack(ctx); err != nil {
		return api.Snapshot{}, err
	}
	summary, err := h.engine.Snapshots.Transfers.Unpack(ctx, in.Tag, in.Replace, in.request.Body)
	return encodeSnapshot(h.engine.Builds.Localize(ctx, summary)), err
}
