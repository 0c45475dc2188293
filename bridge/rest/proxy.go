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

type proxyHandlers struct{ ports *ports.Service }

func (h proxyHandlers) addRoutes(m *mux) {
	pattern := proxyPath + "{path...}"
	m.traits[pattern] |= isStreamed
	m.routes.HandleFunc(pattern, h.proxyByPath)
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

func (h proxyHandlers) proxyByPath(w http.ResponseWriter, r *http.Request) {
	port, err := server.ParsePort("port:", r.PathValue("port"))
	if err != nil {
		server.WriteError(w, err)
		return
	}
	h.proxy(w, r, r.PathValue("id"), port, func(out *http.Request) {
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

func (h proxyHandlers) proxy(w http.ResponseWriter, r *http.Request, id string, port uint16, editRequest func(*http.Request), editReply func(http.Header)) {
	if err := server.CheckOrigin(r); err != nil {
		server.WriteError(w, err)
		return
	}
	server.Proxy{Ports: h.ports, Sandbox: id, Port: port, EditRequest: editRequest, EditReply: editReply, Fail: func(err error, connected bool) {
		failure := server.ToAPI(err)
		if connected {
			failure.Status = http.StatusBadGateway
		}
		server.WriteError(w, failure)
	}}.ServeHTTP(w, r)
}
