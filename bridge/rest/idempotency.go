package rest

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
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

// runsGuestCode marks a route whose failure may follow its effect, so that a failure is not tried again either.
func (r route) runsGuestCode(s *server) route { return r.with(s, isGuestCode) }

// serveOnce is for a POST with a key.
func (g *guard) serveOnce(w http.ResponseWriter, r *http.Request, pattern string, body []byte) {
	request := append([]byte(r.URL.RequestURI()+"\n"), body...)
	earlier, err := g.calls.Do(r.Context(), r.Header.Get(api.IdempotencyKey), request, func(ctx context.Context) *idempotency.Reply {
		recorder := &recordedReply{ResponseWriter: w}
		replayOnly := r.Header.Get(api.ReplayOnly) == "true"
		if replayOnly {
			writeError(recorder, toAPI(errdefs.Conflict.Errorf("the call with this Idempotency-Key was withdrawn, and has had no effect")))
		} else {
			g.routes.ServeHTTP(recorder, r.WithContext(ctx))
		}
		reply := &idempotency.Reply{Status: cmp.Or(recorder.status, http.StatusOK), Header: w.Header().Clone(), Body: recorder.body}
		switch {
		case reply.Status < http.StatusBadRequest, replayOnly:
		case !g.has(pattern, isGuestCode):
			return nil
		case ctx.Err() != nil:
			failure := toAPI(errdefs.Conflict.Errorf("the call with this Idempotency-Key was stopped when its connection broke, and may have done part of its work"))
			reply.Body, _ = json.Marshal(failure)
			reply.Status, reply.Header = failure.Status, http.Header{"Content-Type": {jsonType}}
		}
		return reply
	})
	if err != nil {
		writeError(w, toAPI(err))
	} else if earlier != nil {
		maps.Copy(w.Header(), earlier.Header)
		w.Header().Set("Idempotent-Replayed", "true")
		w.WriteHeader(earlier.Status)
		_, _ = w.Write(earlier.Body)
	}
}

type recordedReply struct {
	http.ResponseWriter
	status int
	body   []byte
}

func (w *recordedReply) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *recordedReply) WriteHeader(status int) {
	w.status = status
	w.ResponseWriter.WriteHeader(status)
}

// Write hides a failure, since a reply that is lost is the one that must be whole here.
func (w *recordedReply) Write(data []byte) (int, error) {
	w.body = append(w.body, data...)
	_, _ = w.ResponseWriter.Write(data)
	return len(data), nil
}
