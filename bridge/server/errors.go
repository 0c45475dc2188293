package server

import (
	"encoding/json"
	"maps"
	"net/http"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

var classStatus = map[errdefs.Class]int{
	errdefs.Invalid:      http.StatusBadRequest,
	errdefs.Unsupported:  http.StatusBadRequest,
	errdefs.Unauthorized: http.StatusUnauthorized,
	errdefs.Forbidden:    http.StatusForbidden,
	errdefs.NotFound:     http.StatusNotFound,
	errdefs.Conflict:     http.StatusConflict,
	errdefs.RolledBack:   http.StatusConflict,
	errdefs.TooLarge:     http.StatusRequestEntityTooLarge,
	errdefs.OverQuota:    http.StatusTooManyRequests,
	errdefs.Internal:     http.StatusInternalServerError,
	errdefs.Unavailable:  http.StatusServiceUnavailable,
	errdefs.DiskFull:     http.StatusInsufficientStorage,
}

// ToAPI gives an error the body and the status of its class.
func ToAPI(err error) *api.Error {
	if worded, ok := err.(*api.Error); ok { //nolint:errorlint // one that is wrapped has more to say
		return worded
	}
	class := errdefs.ClassOf(err)
	return &api.Error{Message: err.Error(), Code: class, Errno: errdefs.ErrnoOf(err), Status: classStatus[class]}
}

// WriteError answers in the REST API's shape.
func WriteError(w http.ResponseWriter, err error) {
	failure := ToAPI(err)
	w.Header().Set("Content-Type", "application/json")
	maps.Copy(w.Header(), failure.GetHeaders())
	if audited, ok := w.(auditedReply); ok {
		audited.entry.Code = string(failure.Code)
	}
	w.WriteHeader(failure.Status)
	_ = json.NewEncoder(w).Encode(failure) // the client may be gone
}

// lingerTime lets a rejected request arrive whole, or its sender would see a reset in place of the reply.
const lingerTime = time.Second

// HangUpAfter ends the connection after the reply, without a wait for the body, so that a stranger holds nothing.
func HangUpAfter(w http.ResponseWriter) {
	w.Header().Set("Connection", "close")
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(lingerTime))
}
