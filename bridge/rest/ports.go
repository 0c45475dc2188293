package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/ports"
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

type portHandlers struct {
	sandboxes sandbox.Service
	ports     *ports.Service
	server    *server.Server
}

func (h portHandlers) addRoutes(m *mux) {
	registerJSON(m, route{"publish-port", http.MethodPost, portsPath, "Publish a guest's TCP port on the host", http.StatusCreated}, h.publishPort)
	registerJSON(m, route{"list-ports", http.MethodGet, portsPath, "List the published ports", 0}, h.listPorts)
	const unpublish = "Stop publishing a port, and end its connections"
	register(m, route{"unpublish-port", http.MethodDelete, portPath, unpublish, 0}, h.unpublishPort)
	register(m, route{"unpublish-port-by-query", http.MethodDelete, portsPath, unpublish, 0},
		func(ctx context.Context, in *portQuery) (*none, error) { return h.unpublishPort(ctx, (*portInput)(in)) })
}

func (h portHandlers) publishPort(ctx context.Context, in *publishCall) (api.Port, error) {
	port, err := h.ports.Publish(ctx, in.ID, uint16(in.Body.Port), in.Body.HostAddr)
	return h.encodePort(in.request, in.ID, port), err
}

func (h portHandlers) listPorts(ctx context.Context, in *portsInput) ([]api.Port, error) {
	status, err := h.sandboxes.Get(ctx, in.ID)
	return encodeAll(status.Ports, func(port sandbox.Port) api.Port { return h.encodePort(in.request, in.ID, port) }), err
}

func (h portHandlers) unpublishPort(ctx context.Context, in *portInput) (*none, error) {
	return nil, h.ports.Unpublish(ctx, in.ID, uint16(in.Port))
}

func (h portHandlers) encodePort(r *http.Request, id string, port sandbox.Port) api.Port {
	return api.Port{Port: int(port.Port), HostAddr: port.HostAddr.String(), URL: siteURL(h.server, r, id, port)}
}
