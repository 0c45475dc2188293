package rest

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"io"
	"net/http"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/idempotency"
)

const (
	jsonType   = "application/json"
	healthPath = "/healthz"
	// bodyTimeout keeps a client that stalls from holding a buffer.
	bodyTimeout = time.Minute
	// lingerTime lets a refused request arrive whole, or its sender would see a reset in place of the reply.
	lingerTime = time.Second
)

// guard stands before every route, so that a new one cannot lack the token check or the size limit.
type guard struct {
	routes    *http.ServeMux
	tokenHash [sha256.Size]byte
	tenants   *tenant.Registry
	maxBody   int64
	open      openCalls
	calls     *idempotency.Ledger
	// traits are by a route's pattern.
	traits map[string]trait
}

type trait int

const (
	// isStreamed is for a route that bounds its body itself.
	isStreamed trait = 1 << iota
	isAdminOnly
	// isGuestCode is for one whose failures count as replies to an idempotency key.
	isGuestCode
)

func (g *guard) has(pattern string, wanted trait) bool { return g.traits[pattern]&wanted != 0 }

func (r route) with(s *server, added trait) route {
	s.guard.traits[r.method+" "+r.path] |= added
	return r
}

func (g *guard) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if r.URL.Path != healthPath {
		known, leave, err := g.authenticate(w, r)
		if err != nil {
			turnAway(w, err)
			return
		}
		defer leave()
		r = known
	}
	if _, pattern := g.routes.Handler(r); pattern == "" {
		g.refuseRoute(w, r)
	} else if g.has(pattern, isAdminOnly) && tenant.Caller(r.Context()) != tenant.Admin {
		writeError(w, toAPI(tenant.RequireAdmin(r.Context(), pattern)))
	} else if g.has(pattern, isStreamed) {
		g.routes.ServeHTTP(w, r)
	} else if body, err := g.readBody(w, r); err != nil {
		writeError(w, toAPI(err))
	} else if r.Method == http.MethodPost && r.Header[api.IdempotencyKey] != nil {
		g.serveOnce(w, r, pattern, body)
	} else {
		g.routes.ServeHTTP(w, r)
	}
}

// hangUpAfter ends the connection after the reply, without a wait for the body, so that a stranger holds nothing.
func hangUpAfter(w http.ResponseWriter) {
	w.Header().Set("Connection", "close")
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(lingerTime))
}

func turnAway(w http.ResponseWriter, err error) {
	if errors.Is(err, errdefs.Unauthorized) {
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	hangUpAfter(w)
	writeError(w, toAPI(err))
}

// refuseRoute answers in JSON where the mux would answer in text.
func (g *guard) refuseRoute(w http.ResponseWriter, r *http.Request) {
	var allowed []string
	for _, method := range []string{http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete} {
		if _, pattern := g.routes.Handler(&http.Request{Method: method, URL: r.URL}); pattern != "" {
			allowed = append(allowed, method)
		}
	}
	if len(allowed) == 0 {
		writeError(w, toAPI(errdefs.NotFound.Errorf("there is no route %.200s; /openapi.json lists them", r.URL.Path)))
		return
	}
	methods := strings.Join(allowed, ", ")
	w.Header().Set("Allow", methods)
	writeError(w, &api.Error{Status: http.StatusMethodNotAllowed, Code: errdefs.Invalid, Message: "this route takes " + methods + " only"})
}

// readBody bounds the body, and passes it on as JSON whatever it is labelled:
// curl's default label is a form, and PowerShell adds a byte-order mark.
func (g *guard) readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	if r.ContentLength == 0 || r.URL.Path == healthPath {
		return nil, nil
	}
	tooLarge := errdefs.TooLarge.Errorf("the request body is over the limit of %d bytes (limits.request_bytes)", g.maxBody)
	if r.ContentLength > g.maxBody {
		return nil, tooLarge
	}
	controller := http.NewResponseController(w)
	_ = controller.SetReadDeadline(time.Now().Add(bodyTimeout))
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, g.maxBody))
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
