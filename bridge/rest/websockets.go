package rest

import (
	"context"
	"net/http"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/bridge/ws"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/ports"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/event"
)

func addWebsocketRoutes(m *mux, sandboxes sandbox.Service, tunnels *ports.Service) {
	registerSocket(m, "stream", sandboxPath+"/stream", "start a process or attach to one",
		func(bridge ws.Bridge, w http.ResponseWriter, r *http.Request, in *sandboxInput) error {
			_, err := sandboxes.Get(r.Context(), in.ID)
			if err == nil {
				bridge.Stream(w, r, in.ID)
			}
			return err
		})
	registerSocket(m, "events", "/v1/events", "sandboxes and snapshots coming, changing and going",
		func(bridge ws.Bridge, w http.ResponseWriter, r *http.Request, _ *none) error {
			bridge.Events(w, r, func(change event.Event) api.Event { return encodeEvent(tenant.Caller(r.Context()), change) })
			return nil
		})
	registerSocket(m, "connect-port", portPath+"/connect", "a TCP connection to the guest",
		func(bridge ws.Bridge, w http.ResponseWriter, r *http.Request, in *portInput) error {
			tunnel, err := tunnels.Dial(r.Context(), in.ID, uint16(in.Port))
			if err == nil {
				bridge.Tunnel(w, r, tunnel)
			}
			return err
		})
}

// registerSocket is register for a websocket. serve returns an error only if it has not answered.
func registerSocket[In any](m *mux, id, path, summary string, serve func(ws.Bridge, http.ResponseWriter, *http.Request, *In) error) {
	register(m, route{id, http.MethodGet, path, "Websocket: " + summary, http.StatusSwitchingProtocols},
		func(_ context.Context, in *In) (*huma.StreamResponse, error) {
			return &huma.StreamResponse{Body: func(call huma.Context) {
				r, w := humago.Unwrap(call)
				lifetime, end := m.server.LifetimeFor(r)
				defer end()
				bridge := ws.Bridge{Engine: m.server.Engine, Lifetime: lifetime, Screens: &m.screens}
				err := bridge.Check(r)
				if err == nil {
					err = serve(bridge, w, r, in)
				}
				if err != nil {
					server.WriteError(w, err)
				}
			}}, nil
		})
}

func encodeEvent(caller string, change event.Event) (encoded api.Event) {
	present := change.Change != event.Removed
	switch subject := change.Subject.(type) {
	case sandbox.Record:
		if encoded.Type, encoded.ID = "sandbox."+string(change.Change), subject.ID; present {
			encoded.Sandbox = new(encodeSandbox(sandbox.Status{Record: subject}))
		}
	case snapshot.Summary:
		if encoded.Type, encoded.Tag = "snapshot."+string(change.Change), subject.Tag; present {
			encoded.Snapshot = new(encodeSnapshot(subject.SeenBy(caller)))
		}
	}
	return encoded
}
