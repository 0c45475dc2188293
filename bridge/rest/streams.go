package rest

import (
	"io"
	"net/http"
	"reflect"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/forkd/forkd/bridge/server"
)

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
