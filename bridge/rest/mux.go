package rest

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/bridge/ws"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
)

const (
	jsonType  = "application/json"
	linesType = "application/x-ndjson"
	// bodyTimeout keeps a client that stalls from holding a buffer.
	bodyTimeout = time.Minute
)

// mux stands before every route, so that a new one cannot lack authentication or the size limit.
type mux struct {
	server  *server.Server
	routes  *http.ServeMux
	api     huma.API
	latency latency
	screens ws.Screens
	// traits are by a route's pattern.
	traits map[string]trait
}

type trait int

const (
	// streamed leaves the request body unread and unbounded, for a handler that bounds it itself.
	streamed trait = 1 << iota
	// adminOnly refuses the route to tenants, before their request is read.
	adminOnly
	// runsGuestCode marks a route whose failure may follow its effect, so that a failure counts as the reply to an idempotency key.
	runsGuestCode
)

func (m *mux) has(pattern string, wanted trait) bool { return m.traits[pattern]&wanted != 0 }

func (r route) with(m *mux, added trait) route {
	m.traits[r.method+" "+r.path] |= added
	return r
}

func (m *mux) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	pattern := server.Match(m.routes, r)
	if r.URL.Path != HealthPath {
		known, leave, err := m.authenticate(w, r)
		if err != nil {
			if server.HangUpAfter(w); errors.Is(err, errdefs.Unauthorized) {
				w.Header().Set("WWW-Authenticate", "Bearer")
			}
			server.WriteError(w, err)
			return
		}
		defer leave()
		r = known
	}
	if err := m.dispatch(w, r, pattern); err != nil {
		server.WriteError(w, err)
	}
}

func (m *mux) authenticate(w http.ResponseWriter, r *http.Request) (known *http.Request, leave func(), err error) {
	token, found := server.BearerToken(r)
	if !found {
		return nil, nil, errdefs.Unauthorized.Errorf("a token is required: send \"Authorization: Bearer TOKEN\", with the token from the daemon's data directory")
	}
	return m.server.Authenticate(w, r, token)
}

// dispatch has answered unless it returns an error.
func (m *mux) dispatch(w http.ResponseWriter, r *http.Request, pattern string) error {
	if pattern == "" {
		return m.refuseRoute(w, r)
	} else if m.has(pattern, adminOnly) && tenant.Caller(r.Context()) != tenant.Admin {
		return tenant.RequireAdmin(r.Context(), pattern)
	} else if !m.has(pattern, streamed) {
		if body, err := m.readBody(w, r); err != nil {
			return err
		} else if r.Method == http.MethodPost && r.Header[api.IdempotencyKey] != nil {
			return m.serveOnce(w, r, pattern, body)
		}
	}
	m.routes.ServeHTTP(w, r)
	return nil
}

// refuseRoute gives an error for JSON, where the standard mux would answer in text.
func (m *mux) refuseRoute(w http.ResponseWriter, r *http.Request) error {
	var allowed []string
	for _, method := range []string{http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete} {
		if _, pattern := m.routes.Handler(&http.Request{Method: method, URL: r.URL}); pattern != "" {
			allowed = append(allowed, method)
		}
	}
	if len(allowed) == 0 {
		return errdefs.NotFound.Errorf("there is no route %.200s; /openapi.json lists them", r.URL.Path)
	}
	methods := strings.Join(allowed, ", ")
	w.Header().Set("Allow", methods)
	return &api.Error{Status: http.StatusMethodNotAllowed, Code: errdefs.Invalid, Message: "this route takes " + methods + " only"}
}

// readBody bounds the body, and passes it on as JSON whatever it is labelled:
// curl's default label is a form, and PowerShell adds a byte-order mark.
func (m *mux) readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	if r.ContentLength == 0 || r.URL.Path == HealthPath {
		return nil, nil
	}
	limit := m.server.Engine.Config.Limits.RequestBytes
	tooLarge := errdefs.TooLarge.Errorf("the request body is over the limit of %d bytes (limits.request_bytes)", limit)
	if r.ContentLength > limit {
		return nil, tooLarge
	}
	controller := http.NewResponseController(w)
	_ = controller.SetReadDeadline(time.Now().Add(bodyTimeout))
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
	if errors.As(err, new(*http.MaxBytesError)) {
		return nil, tooLarge
	} else if err != nil {
		return nil, errdefs.Invalid.Errorf("reading the request body: %w", err)
	}
	_ = controller.SetReadDeadline(time.Time{})
	// The decoder would replace such bytes in silence.
	if !utf8.Valid(body) {
		return nil, errdefs.Invalid.Errorf("the JSON body is malformed: it is not UTF-8")
	}
	body = bytes.TrimPrefix(body, []byte("\ufeff"))
	r.Body = io.NopCloser(bytes.NewReader(body))
	r.Header.Set("Content-Type", jsonType)
	return body, nil
}
