package rest

import (
	"context"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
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

// PortsInput is exported because huma sees only such embedded fields.
type PortsInput struct {
	ID string `path:"id"`
	// The daemon's address, as the caller knows it.
	scheme, host string
}

// Resolve notes how the caller reached the daemon.
func (in *PortsInput) Resolve(request huma.Context) []error {
	if in.scheme, in.host = "http", request.Host(); request.TLS() != nil || request.Header(forwardedScheme) == "https" {
		in.scheme = "https"
	}
	return nil
}

type publishCall struct {
	PortsInput
	Body api.PortRequest
}

func (s *server) portRoutes() {
	registerJSON(s, route{"publish-port", http.MethodPost, portsPath, "Publish a guest's TCP port on the host", http.StatusCreated}, s.publishPort)
	registerJSON(s, route{"list-ports", http.MethodGet, portsPath, "List the published ports", 0}, s.listPorts)
	const unpublish = "Stop publishing a port, and end its connections"
	register(s, route{"unpublish-port", http.MethodDelete, portPath, unpublish, 0}, s.unpublishPort)
	register(s, route{"unpublish-port-by-query", http.MethodDelete, portsPath, unpublish, 0},
		func(ctx context.Context, in *portQuery) (*none, error) { return s.unpublishPort(ctx, (*portInput)(in)) })
}

func (s *server) publishPort(ctx context.Context, in *publishCall) (api.Port, error) {
	port, err := s.Engine.Ports.Publish(ctx, in.ID, uint16(in.Body.Port), in.Body.HostAddr)
	return s.encodePort(in.PortsInput, port), err
}

func (s *server) listPorts(ctx context.Context, in *PortsInput) ([]api.Port, error) {
	status, err := s.Engine.Sandboxes.Get(ctx, in.ID)
	return encodeAll(status.Ports, func(port sandbox.Port) api.Port { return s.encodePort(*in, port) }), err
}

func (s *server) unpublishPort(ctx context.Context, in *portInput) (*none, error) {
	return nil, s.Engine.Ports.Unpublish(ctx, in.ID, uint16(in.Port))
}

func (s *server) encodePort(in PortsInput, port sandbox.Port) api.Port {
	return api.Port{Port: int(port.Port), HostAddr: port.HostAddr.String(), URL: s.siteURL(in.scheme, in.host, in.ID, port)}
}
