package rest

import (
	"crypto/hmac"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/danielgtaylor/huma/v2"
	"github.com/gorilla/websocket"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/ports"
	"github.com/forkd/forkd/core/tenant"
)

const (
	proxyPath    = portPath + "/proxy/"
	subprotocols = "Sec-Websocket-Protocol"
)

func addProxyRoute(m *mux, tunnels *ports.Service) {
	pattern := proxyPath + "{path...}"
	m.traits[pattern] |= streamed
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

// A site is a published port under a host name of its own, for a browser. It never leads to the API.

const keyName = "forkd_key"

var cookieDomain = regexp.MustCompile(`(?i);\s*domain\s*=[^;]*`)

func siteKey(s *server.Server, id string, port sandbox.Port) string {
	return s.Sign("site", id, port.Port, port.HostAddr)
}

// schemeOf says how the client reached the daemon, or a proxy before it.
func schemeOf(r *http.Request) string {
	if r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
		return "https"
	}
	return "http"
}

// siteURL has the scheme and the port by which the request came.
func siteURL(s *server.Server, r *http.Request, id string, port sandbox.Port) string {
	host := fmt.Sprintf("%d-%s.%s", port.Port, id, s.Engine.Config.ProxyDomain)
	if daemonPort := (&url.URL{Host: r.Host}).Port(); daemonPort != "" {
		host += ":" + daemonPort
	}
	return (&url.URL{Scheme: schemeOf(r), Host: host, Path: "/", RawQuery: keyName + "=" + siteKey(s, id, port)}).String()
}

// ServeSite passes a request that has the site's key to the guest, for the sandbox's owner.
func ServeSite(s *server.Server, w http.ResponseWriter, r *http.Request, id, number string) {
	key := r.URL.Query().Get(keyName)
	remembered := key == ""
	if cookie, err := r.Cookie(keyName); remembered && err == nil {
		key = cookie.Value
	}
	// The owner is not known yet. Without a key, a missing sandbox looks like any other.
	status, _ := s.Engine.Sandboxes.Get(tenant.As(r.Context(), tenant.Admin), id)
	index := slices.IndexFunc(status.Ports, func(port sandbox.Port) bool {
		return strconv.Itoa(int(port.Port)) == number && hmac.Equal([]byte(key), []byte(siteKey(s, id, port)))
	})
	if index < 0 {
		server.WriteError(w, errdefs.Unauthorized.Errorf("open the whole url of a port that is published, with its %s", keyName))
		return
	}
	proxy(s.Engine.Ports, w, r.WithContext(tenant.As(r.Context(), status.Tenant)), id, status.Ports[index].Port, func(out *http.Request) {
		out.URL.RawQuery = withoutKey(out.URL.RawQuery, "&")
		if out.Header.Set("Cookie", withoutKey(out.Header.Get("Cookie"), "; ")); out.Header.Get("Cookie") == "" {
			out.Header.Del("Cookie")
		}
	}, func(reply http.Header) {
		for i, cookie := range reply["Set-Cookie"] { // one site's cookies are not for its siblings
			reply["Set-Cookie"][i] = cookieDomain.ReplaceAllString(cookie, "")
		}
		if !remembered {
			reply.Add("Set-Cookie", (&http.Cookie{Name: keyName, Value: key, Path: "/", HttpOnly: true, Secure: schemeOf(r) == "https", SameSite: http.SameSiteLaxMode}).String())
		}
	})
}

func withoutKey(pairs, separator string) string {
	return strings.Join(slices.DeleteFunc(strings.Split(pairs, separator), func(pair string) bool { return strings.HasPrefix(pair, keyName+"=") }), separator)
}
