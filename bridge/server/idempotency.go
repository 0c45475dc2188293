package server

import (
	"context"
	"maps"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/tenant/idempotency"
)

// ServeOnce serves a request that has an idempotency key, or repeats the reply that the key has. request is what
// must be the same each time. keep may edit the reply, and says whether to store it. After an error nothing has been sent.
func (s *Server) ServeOnce(w http.ResponseWriter, r *http.Request, request []byte, serve http.HandlerFunc, keep func(*idempotency.Reply) bool) error {
	earlier, err := s.Engine.Calls.Do(r.Context(), r.Header.Get(api.IdempotencyKey), request, func(ctx context.Context) *idempotency.Reply {
		reply := &idempotency.Reply{Status: http.StatusOK}
		serve(recorder{w, reply}, r.WithContext(ctx))
		if reply.Header = w.Header().Clone(); !keep(reply) {
			return nil
		}
		return reply
	})
	if earlier != nil {
		maps.Copy(w.Header(), earlier.Header)
		w.WriteHeader(earlier.Status)
		_, _ = w.Write(earlier.Body)
	}
	return err
}

type recorder struct {
	http.ResponseWriter
	reply *idempotency.Reply
}

func (w recorder) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w recorder) WriteHeader(status int) {
	w.reply.Status = status
	w.ResponseWriter.WriteHeader(status)
}

// Write hides a failure, since a reply that is lost is the one that must be whole here.
func (w recorder) Write(data []byte) (int, error) {
	w.reply.Body = append(w.reply.Body, data...)
	_, _ = w.ResponseWriter.Write(data)
	return len(data), nil
}
