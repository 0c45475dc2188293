package rest

import (
	"context"
	"io"
	"log/slog"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
)

const (
	packPath, unpackPath = "/v1/snapshots/{tag}/pack", "/v1/snapshots/unpack"
	packType             = "application/zstd"
)

func (s *server) packRoutes() {
	register(s, route{"pack", http.MethodGet, packPath, "A snapshot with its whole chain, as one file", 0}, s.pack)
	registerJSON(s, route{"unpack", http.MethodPost, unpackPath, "Add the snapshot of a pack", http.StatusCreated}.streamed(s), s.unpack)

	// huma cannot see the type of a stream.
	stream := map[string]*huma.MediaType{packType: {Schema: &huma.Schema{Type: huma.TypeString, Format: "binary"}}}
	paths := s.api.OpenAPI().Paths
	paths[packPath].Get.Responses["200"].Content = stream
	paths[unpackPath].Post.RequestBody = &huma.RequestBody{Required: true, Content: stream}
}

func (s *server) pack(ctx context.Context, in *snapshotInput) (*huma.StreamResponse, error) {
	snapshots := s.Engine.Snapshots
	manifest, err := snapshots.Acquire(ctx, in.Tag)
	if err != nil {
		return nil, err
	}
	return &huma.StreamResponse{Body: func(reply huma.Context) {
		defer snapshots.Release(ctx, manifest.Ref())
		reply.SetHeader("Content-Type", packType)
		if err := snapshots.Pack(ctx, manifest, reply.BodyWriter()); err != nil {
			slog.Warn("packing a snapshot", "tag", in.Tag, "error", err)
			panic(http.ErrAbortHandler) // the status is sent: only a broken stream can still tell the client
		}
	}}, nil
}

type unpackInput struct {
	Tag     string `query:"tag" doc:"Default: the tag that it was packed with"`
	Replace bool   `query:"replace" doc:"Take the tag from a snapshot that has it, once the pack has proved good"`
	stream  io.Reader
}

// Resolve takes the body unread.
func (in *unpackInput) Resolve(request huma.Context) []error {
	in.stream = request.BodyReader()
	return nil
}

func (s *server) unpack(ctx context.Context, in *unpackInput) (api.Snapshot, error) {
	if err := s.Engine.CheckUnpack(ctx); err != nil {
		return api.Snapshot{}, err
	}
	summary, err := s.Engine.Snapshots.Unpack(ctx, in.Tag, in.Replace, in.stream)
	return encodeSnapshot(s.Engine.Builds.Localize(ctx, summary)), err
}
