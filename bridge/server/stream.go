package server

import (
	"encoding/json"
	"io"
	"log/slog"
	"net/http"

	"github.com/forkd/forkd/core/errdefs"
)

// LateReply sends its status with the first byte, so that an earlier failure can still have its own.
type LateReply struct {
	writer http.ResponseWriter
	Begun  bool
}

func (r *LateReply) Write(data []byte) (int, error) {
	r.Begun = true
	return r.writer.Write(data)
}

// Send writes one line of JSON, and flushes it.
func (r *LateReply) Send(value any) error {
	if err := json.NewEncoder(r).Encode(value); err != nil {
		return err
	}
	return http.NewResponseController(r.writer).Flush()
}

// Download streams what produce writes, and returns a failure from before the first byte.
// A later one aborts the connection, or a part would pass for the whole.
func Download(w http.ResponseWriter, r *http.Request, mediaType string, produce func(*LateReply) error) error {
	w.Header().Set("Content-Type", mediaType)
	reply := &LateReply{writer: w}
	err := produce(reply)
	if err == nil || !reply.Begun {
		return err
	} else if r.Context().Err() == nil {
		slog.Warn("a download broke off", "route", r.URL.Path, "error", err)
	}
	panic(http.ErrAbortHandler)
}

// Upload is content whose failure is its sender's. Fault says what a failure means, such as "was cut off".
type Upload struct {
	Content io.Reader
	Fault   string
}

func (u Upload) Read(buffer []byte) (int, error) {
	n, err := u.Content.Read(buffer)
	if err != nil && err != io.EOF { //nolint:errorlint // readers return it bare
		err = errdefs.Invalid.Errorf("the upload %s: %s", u.Fault, err.Error()) // not wrapped, or it could pass for an end
	}
	return n, err
}
