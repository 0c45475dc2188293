package rest

import (
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/danielgtaylor/huma/v2"
	"github.com/gorilla/websocket"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/internal/guestproxy"
	"github.com/forkd/forkd/bridge/ws"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	proxyPath    = portPath + "/proxy/"
	subprotocols = "Sec-Websocket-Protocol"
)

func (s *server) proxyRoutes() {
	pattern := proxyPath + "{path...}"
	s.guard.traits[pattern] |= isStreamed
	s.guard.routes.HandleFunc(pattern, s.proxyByPath)
	operation := &huma.Operation{
		OperationID: "proxy", Method: http.MethodGet, Path: proxyPath + "{path}",
		Summary:   "Call the guest's HTTP or websocket server, with any method",
		Responses: map[string]*huma.Response{"default": {Description: "The guest's reply"}},
	}
	for _, name := range []string{"id", "port", "path"} {
		operation.Parameters = append(operation.Parameters, &huma.Param{Name: name, In: "path", Required: true, Schema: &huma.Schema{Type: huma.TypeString}})
	}
	s.api.OpenAPI().AddOperation(operation)
}

func (s *server) proxyByPath(w http.ResponseWriter, r *http.Request) {
	port, err := strconv.ParseUint(r.PathValue("port"), 10, 16)
	if err != nil || port == 0 {
		writeError(w, toAPI(errdefs.Invalid.Errorf("port: %.40q is not a number from 1 to 65535", r.PathValue("port"))))
		return
	}
	if err := ws.CheckOrigin(r); err != nil {
		writeError(w, toAPI(err))
		return
	}
	s.proxy(w, r, r.PathValue("id"), uint16(port), func(out *http.Request) {
		segments := strings.SplitN(r.URL.EscapedPath(), "/", strings.Count(proxyPath, "/")+1)
		out.URL.Path, out.URL.RawPath = "/"+r.PathValue("path"), "/"+segments[len(segments)-1]
		for _, credential := range []string{"Authorization", "Cookie", subprotocols} {
			out.Header.Del(credential)
		}
		offered := slices.DeleteFunc(websocket.Subprotocols(r), func(name string) bool { return strings.HasPrefix(name, api.TokenSubprotocol) })
		if len(offered) > 0 {
			out.Header.Set(subprotocols, strings.Join(offered, ", "))
		}
	}, guestproxy.Confine)
}

func (s *server) proxy(w http.ResponseWriter, r *http.Request, id string, port uint16, editRequest func(*http.Request), editReply func(http.Header)) {
	guestproxy.Proxy{Ports: s.Engine.Ports, Sandbox: id, Port: port, EditRequest: editRequest, EditReply: editReply, Fail: func(err error, connected bool) {
		failure := toAPI(err)
		if connected {
			failure.Status = http.StatusBadGateway
		}
		writeError(w, failure)
	}}.ServeHTTP(w, r)
}
