package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/engine"
)

// LogInput is exported because huma sees only such embedded fields.
type LogInput struct {
	Offset int64 `query:"offset" minimum:"0" doc:"That of an earlier reply, to get only what is new"`
}

type consoleInput struct {
	ID string `path:"id"`
	LogInput
}

func addLogRoutes(m *mux, e *engine.Engine) {
	registerJSON(m, route{"daemon-log", http.MethodGet, "/v1/daemon/log", "The end of the daemon's log", 0}.with(m, adminOnly),
		func(_ context.Context, in *LogInput) (api.Log, error) { return m.server.Log.From(in.Offset), nil })
	registerJSON(m, route{"console", http.MethodGet, sandboxPath + "/console", "The end of what its kernel and VMM have printed since it last started or woke", 0},
		func(ctx context.Context, in *consoleInput) (api.Log, error) {
			text, end, err := e.Console(ctx, in.ID, in.Offset, api.MaxLogBytes)
			return api.Log{Text: string(text), Offset: end}, err
		})
}
