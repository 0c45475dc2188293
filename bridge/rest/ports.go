package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/sandbox"
)

const (
	portsPath = sandboxPath + "/ports"
	portPath  = portsPath + "/{port}"
)

type portInput struct {
	ID   string `path:"id"`
	Port int    `path:"port" minimum:"1" maximum:"65535"`
}

type portQuery struct {
	ID   string `path:"id"`
	Port int    `query:"port" required:"true" minimum:"1" maximum:"65535"`
}

type portsInput struct {
	ID string `path:"id"`
	rawRequest
}

type publishCall struct {
	ID string `path:"id"`
	rawRequest
	Body api.PortRequest
}

func addPortRoutes(m *mux, e *engine.Engine) {
	registerJSON(m, route{"publish-port", http.MethodPost, portsPath, "Publish a guest's TCP port on the host", http.StatusCreated},
		func(ctx context.Context, in *publishCall) (api.Port, error) {
			port, err := e.Ports.Publish(ctx, in.ID, uint16(in.Body.Port), in.Body.HostAddr)
			return encodePort(m.server, in.request, in.ID, port), err
		})
	registerJSON(m, route{"list-ports", http.MethodGet, portsPath, "List the published ports", 0},
		func(ctx context.Context, in *portsInput) ([]api.Port, error) {
			status, err := e.Sandboxes.Get(ctx, in.ID)
			return encodeAll(status.Ports, func(port sandbox.Port) api.Port { return encodePort(m.server, in.request, in.ID, port) }), err
		})
	const summary = "Stop publishing a port, and end its connections"
	register(m, route{"unpublish-port", http.MethodDelete, portPath, summary, 0},
		func(ctx context.Context, in *portInput) (*none, error) {
			return nil, e.Ports.Unpublish(ctx, in.ID, uint16(in.Port))
		})
	register(m, route{"unpublish-port-by-query", http.MethodDelete, portsPath, summary, 0},
		func(ctx context.Context, in *portQuery) (*none, error) {
			return nil, e.Ports.Unpublish(ctx, in.ID, uint16(in.Port))
		})
}

func encodePort(s *server.Server, r *http.Request, id string, port sandbox.Port) api.Port {
	return api.Port{Port: int(port.Port), HostAddr: port.HostAddr.String(), URL: siteURL(s, r, id, port)}
}
