package rest

import (
	"context"
	"io"
	"net/http"
	"reflect"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/forkd/forkd/bridge/server"
)

// registerDownload is register for a GET whose reply is a stream. mediaType and value are as for streamOf.
func registerDownload[In any](m *mux, r route, mediaType string, value any, produce func(context.Context, *In, *server.LateReply) error) {
	register(m, r, func(ctx context.Context, in *In) (*huma.StreamResponse, error) {
		return download(mediaType, func(reply *server.LateReply) error { return produce(ctx, in, reply) }), nil
	})
	m.api.OpenAPI().Paths[r.path].Get.Responses["200"].Content = m.streamOf(mediaType, value)
}

// registerUpload is register for a PUT whose body is a stream.
func registerUpload[In any](m *mux, r route, mediaType string, handle func(context.Context, *In) (*none, error)) {
	register(m, r.with(m, streamed), handle)
	m.api.OpenAPI().Paths[r.path].Put.RequestBody = &huma.RequestBody{Content: m.streamOf(mediaType, nil)}
}

// download is server.Download as a handler's reply.
func download(mediaType string, produce func(*server.LateReply) error) *huma.StreamResponse {
	return &huma.StreamResponse{Body: func(call huma.Context) {
		r, w := humago.Unwrap(call)
		if err := server.Download(w, r, mediaType, produce); err != nil {
			server.WriteError(w, err)
		}
	}}
}

// rawRequest is an input that has the request itself, with its body unread.
type rawRequest struct{ request *http.Request }

func (b *rawRequest) Resolve(call huma.Context) []error {
	b.request, _ = humago.Unwrap(call)
	return nil
}

func (b rawRequest) content() io.Reader {
	return server.Upload{Content: b.request.Body, Fault: "was cut off"}
}

// streamOf documents a stream of such values, or with nil of bytes. huma cannot see its type.
func (m *mux) streamOf(mediaType string, value any) map[string]*huma.MediaType {
	schema := &huma.Schema{Type: huma.TypeString, Format: "binary"}
	if value != nil {
		schema = m.api.OpenAPI().Components.Schemas.Schema(reflect.TypeOf(value), true, "")
	}
	return map[string]*huma.MediaType{mediaType: {Schema: schema}}
}
