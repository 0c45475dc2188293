package rest

import (
	"encoding/json"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant/idempotency"
)

var keyParameter = &huma.Param{
	Name: api.IdempotencyKey, In: "header", Schema: &huma.Schema{Type: huma.TypeString, Pattern: "^[!-~]([ -~]{0,253}[!-~])?$"},
	Description: "A call that is sent again with the same key gets the first one's reply",
}

var replayOnlyParameter = &huma.Param{
	Name: api.ReplayOnly, In: "header", Schema: &huma.Schema{Type: huma.TypeBoolean},
	Description: "Only fetch the reply to the key. If there is none the answer is a 409, also to the call itself if that is still on its way",
}

// serveOnce is for a POST with a key.
func (m *mux) serveOnce(w http.ResponseWriter, r *http.Request, pattern string, body []byte) error {
	serve, replayOnly := m.routes.ServeHTTP, r.Header.Get(api.ReplayOnly) == "true"
	if replayOnly {
		serve = func(w http.ResponseWriter, _ *http.Request) {
			server.WriteError(w, errdefs.Conflict.Errorf("the call with this Idempotency-Key was withdrawn, and has had no effect"))
		}
	}
	return m.server.ServeOnce(w, r, append([]byte(r.URL.RequestURI()+"\n"), body...), serve, func(reply *idempotency.Reply) bool {
		switch {
		case reply.Status < http.StatusBadRequest, replayOnly:
		case !m.has(pattern, runsGuestCode):
			return false
		case r.Context().Err() != nil:
			failure := server.ToAPI(errdefs.Conflict.Errorf("the call with this Idempotency-Key was stopped when its connection broke, and may have done part of its work"))
			reply.Body, _ = json.Marshal(failure)
			reply.Status, reply.Header = failure.Status, http.Header{"Content-Type": {jsonType}}
		}
		reply.Header["Idempotent-Replayed"] = []string{"true"}
		return true
	})
}
