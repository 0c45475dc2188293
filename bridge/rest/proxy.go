package rest

import (
	"context"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/danielgtaylor/huma/v2"
	"github.com/gorilla/websocket"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/ws"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	proxyPath = portPath + "/proxy/"
	// opaqueOrigin lacks allow-same-origin, so that a guest's page has an origin that matches no other.
	opaqueOrigin    = "sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads"
	subprotocols    = "Sec-Websocket-Protocol"
	maxReplyHeaders = 1 << 20
)

// originWide are the headers with which a reply could change the whole origin that it came from.
var originWide = []string{"Set-Cookie", "Service-Worker-Allowed", "Clear-Site-Data", "Strict-Transport-Security", "Alt-Svc", "Nel", "Report-To"}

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
	}, func(reply http.Header) {
		for _, name := range originWide {
			reply.Del(name)
		}
		reply.Add("Content-Security-Policy", opaqueOrigin)
		reply.Set("X-Content-Type-Options", "nosniff")
	})
}

// proxy passes one request to a guest's server, to which it looks as if it came from localhost.
func (s *server) proxy(w http.ResponseWriter, r *http.Request, id string, port uint16, editRequest func(*http.Request), editReply func(http.Header)) {
	tunnel, err := s.Engine.Sandboxes.Dial(r.Context(), id, port)
	if err != nil {
		writeError(w, toAPI(err))
		return
	}
	defer tunnel.Close()
	target := &url.URL{Scheme: "http", Host: "localhost:" + strconv.Itoa(int(port))}
	_ = http.NewResponseController(w).EnableFullDuplex() // a server may answer before it has read the body
	(&httputil.ReverseProxy{
		Rewrite: func(request *httputil.ProxyRequest) {
			request.SetURL(target)
			request.SetXForwarded()
			if request.Out.Header.Get("Origin") != "" {
				request.Out.Header.Set("Origin", target.String())
			}
			editRequest(request.Out)
		},
		ModifyResponse: func(reply *http.Response) error {
			editReply(reply.Header)
			return nil
		},
		Transport: &http.Transport{
			DialContext:       func(context.Context, string, string) (net.Conn, error) { return tunnel.Conn(), nil },
			DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxReplyHeaders,
		},
		FlushInterval: -1,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			failure := toAPI(errdefs.Unavailable.Errorf("the guest's port %d gave no HTTP reply: %.200s", port, err))
			failure.Status = http.StatusBadGateway
			writeError(w, failure)
		},
	}).ServeHTTP(finalOnly{w}, r)
}

// finalOnly drops a guest's interim replies, whose headers nothing has checked.
type finalOnly struct{ http.ResponseWriter }

func (w finalOnly) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w finalOnly) WriteHeader(status int) {
	if status >= http.StatusOK {
		w.ResponseWriter.WriteHeader(status)
	}
}
