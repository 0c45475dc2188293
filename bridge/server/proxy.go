package server

import (
	"context"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox/ports"
)

const (
	// opaqueOrigin lacks allow-same-origin, so that a guest's page has an origin that matches no other.
	opaqueOrigin    = "sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads"
	maxReplyHeaders = 1 << 20
)

// originWide are the headers with which a reply could change the whole origin that it came from.
var originWide = []string{"Set-Cookie", "Service-Worker-Allowed", "Clear-Site-Data", "Strict-Transport-Security", "Alt-Svc", "Nel", "Report-To"}

// Confine is for a reply that comes from the daemon's own origin.
func Confine(reply http.Header) {
	for _, name := range originWide {
		reply.Del(name)
	}
	reply.Add("Content-Security-Policy", opaqueOrigin)
	reply.Set("X-Content-Type-Options", "nosniff")
}

var siteLabel = regexp.MustCompile(`^(\d{1,5})-(sb-[0-9a-f]+)$`)

// Site returns the port and the sandbox that a host name under the proxy domain stands for, or nothing.
func (s *Server) Site(r *http.Request) (port, sandboxID string) {
	label, parent, _ := strings.Cut(strings.ToLower((&url.URL{Host: r.Host}).Hostname()), ".")
	if site := siteLabel.FindStringSubmatch(label); site != nil && parent == s.Engine.Config.ProxyDomain {
		return site[1], site[2]
	}
	return "", ""
}

// ParsePort reads a guest's port from a path or a header. The error starts with what.
func ParsePort(what, number string) (uint16, error) {
	port, err := strconv.ParseUint(number, 10, 16)
	if err != nil || port == 0 {
		return 0, errdefs.Invalid.Errorf("%s %.40q is not a number from 1 to 65535", what, number)
	}
	return uint16(port), nil
}

// Proxy leads to one port of a guest.
type Proxy struct {
	Ports       *ports.Service
	Sandbox     string
	Port        uint16
	EditRequest func(*http.Request)
	EditReply   func(http.Header)
	// Fail answers the request. connected says that the port was open.
	Fail func(err error, connected bool)
}

// ServeHTTP passes one request to the guest's server, to which it looks as if it came from localhost.
func (p Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	tunnel, err := p.Ports.Dial(r.Context(), p.Sandbox, p.Port)
	if err != nil {
		p.Fail(err, false)
		return
	}
	defer tunnel.Close()
	target := &url.URL{Scheme: "http", Host: "localhost:" + strconv.Itoa(int(p.Port))}
	_ = http.NewResponseController(w).EnableFullDuplex() // a server may answer before it has read the body
	(&httputil.ReverseProxy{
		Rewrite: func(request *httputil.ProxyRequest) {
			request.Out.URL.RawQuery = request.In.URL.RawQuery // the library drops a part with a semicolon
			request.SetURL(target)
			request.SetXForwarded()
			if request.Out.Header.Get("Origin") != "" {
				request.Out.Header.Set("Origin", target.String())
			}
			p.EditRequest(request.Out)
		},
		ModifyResponse: func(reply *http.Response) error {
			p.EditReply(reply.Header)
			return nil
		},
		Transport: &http.Transport{
			DialContext:       func(context.Context, string, string) (net.Conn, error) { return tunnel.Conn(), nil },
			DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxReplyHeaders,
		},
		FlushInterval: -1,
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			p.Fail(errdefs.Unavailable.Errorf("the guest's port %d gave no HTTP reply: %.200s", p.Port, err), true)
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
