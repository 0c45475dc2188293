package rest

import (
	"log/slog"
	"net/http"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"
)

// lateReply sends its status with the first byte, so that an earlier failure can still have its own.
type lateReply struct {
	writer http.ResponseWriter
	begun  bool
}

func (r *lateReply) Write(data []byte) (int, error) {
	r.begun = true
	return r.writer.Write(data)
}

func (r *lateReply) flush() { _ = http.NewResponseController(r.writer).Flush() }

// download streams what produce writes. A failure after the first byte aborts the connection.
func download(mediaType string, produce func(*lateReply) error) *huma.StreamResponse {
	return &huma.StreamResponse{Body: func(call huma.Context) {
		request, writer := humago.Unwrap(call)
		writer.Header().Set("Content-Type", mediaType)
		reply := &lateReply{writer: writer}
		switch err := produce(reply); {
		case err == nil:
		case !reply.begun:
			writeError(writer, toAPI(err))
		default:
			if request.Context().Err() == nil {
				slog.Warn("a download broke off", "route", request.URL.Path, "error", err)
			}
			panic(http.ErrAbortHandler)
		}
	}}
}
