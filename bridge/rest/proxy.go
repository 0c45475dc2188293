package rest

import (
	"net/http"
	"slices"
	"strings"

	"github.com/danielgtaylor/huma/v2"
	"github.com/gorilla/websocket"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/sandbox/ports"
)

const (
	proxyPath    = portPath + "/proxy/"
	subprotocols = "Sec-Websocket-Protocol"
)

func addProxyRoute(m *mux, tunnels *ports.Service) {
	pattern := proxyPath + "{path...}"
	m.traits[pattern] |= isStreamed
	m.routes.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) { proxyByPath(tunnels, w, r) })
	operation := &huma.Operation{
		OperationID: "proxy", Method: http.MethodGet, Path: proxyPath + "{path}",
		Summary:   "Call the guest's HTTP or websocket server, with any method",
		Responses: map[string]*huma.Response{"default": {Description: "The guest's reply"}},
	}
	for _, name := range []string{"id", "port", "path"} {
		operation.Parameters = append(operation.Parameters, &huma.Param{Name: name, In: "path", Required: true, Schema: &huma.Schema{Type: huma.TypeString}})
	}
	m.api.OpenAPI().AddOperation(operation)
}

func proxyByPath(tunnels *ports.Service, w http.ResponseWriter, r *http.Request) {
	port, err := server.ParsePort("port:", r.PathValue("port"))
	if err != nil {
		server.WriteError(w, err)
		return
	}
	proxy(tunnels, w, r, r.PathValue("id"), port, func(out *http.Request) {
		segments := strings.SplitN(r.URL.EscapedPath(), "/", strings.Count(proxyPath, "/")+1)
		out.URL.Path, out.URL.RawPath = "/"+r.PathValue("path"), "/"+segments[len(segments)-1]
		for _, credential := range []string{"Authorization", "Cookie", subprotocols} {
			out.Header.Del(credential)
		}
		offered := slices.DeleteFunc(websocket.Subprotocols(r), func(name string) bool { return strings.HasPrefix(name, api.TokenSubprotocol) })
		if len(offered) > 0 {
			out.Header.Set(subprotocols, strings.Join(offered, ", "))
		}
	}, server.Confine)
}

func proxy(tunnels *ports.Service, w http.ResponseWriter, r *http.Request, id string, port uint16, editRequest func(*http.Request), editReply func(http.Header)) {
	if err := server.CheckOrigin(r); err != nil {
		server.WriteError(w, err)
		return
	}
	server.Proxy{Ports: tunnels, Sandbox: id, Port: port, EditRequest: editRequest, EditReply: editReply, Fail: func(err error, connected bool) {
		failure := server.ToAPI(err)
		if connected {
			failure.Status = http.StatusBadGateway
		}
		server.WriteError(w, failure)
	}}.ServeHTTP(w, r)
}
