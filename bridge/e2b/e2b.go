// Package e2b serves the protocols of E2B's SDKs: the control plane, and what its sandboxes answer
// on their ports. A handler translates, calls core and translates back. docs/e2b.md says what differs.
package e2b

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/internal/httpstatus"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant/audit"
)

// Gate lets a caller in as the REST API does. Call leave when the request has been answered.
type Gate interface {
	ByToken(w http.ResponseWriter, r *http.Request, token string) (known *http.Request, leave func(), err error)
	// ByTokenID is for a caller who has proved a right that comes from that token. The administrator's has no id.
	ByTokenID(w http.ResponseWriter, r *http.Request, id string) (known *http.Request, leave func(), err error)
	// HangUpAfter keeps one who is refused from holding the connection.
	HangUpAfter(w http.ResponseWriter)
}

// Options are what the bridge works with.
type Options struct {
	Engine *engine.Engine
	Gate   Gate
	// Key signs the sandboxes' tokens.
	Key string
	// Lifetime ends the work that outlasts its request.
	Lifetime context.Context
}

// Bridge is an http.Handler for the requests that it Owns.
type Bridge struct {
	Options
	control, envd, interpreter *http.ServeMux
	watchers                   watchers
	runs                       runs
	searching                  sync.Mutex
}

// New returns the bridge.
func New(options Options) *Bridge {
	b := &Bridge{Options: options, control: http.NewServeMux(), envd: http.NewServeMux(), interpreter: http.NewServeMux()}
	b.sandboxRoutes()
	b.snapshotRoutes()
	b.processRoutes()
	b.filesystemRoutes()
	b.watchRoutes()
	b.transferRoutes()
	b.interpreterRoutes()
	return b
}

var controlRoots = []string{"/sandboxes/", "/v2/sandboxes/", "/snapshots/", "/templates/"}

// Owns goes by the headers before the path, since a guest may serve any path.
func (b *Bridge) Owns(r *http.Request) bool {
	if b.isForSandbox(r) || b.isSite(r) {
		return b.isForSandbox(r)
	}
	// A key that is sent along to forkd's own routes may be for a guest's server.
	hasKey := strings.HasPrefix(r.Header.Get(keyHeader), api.E2BKeyPrefix) && !strings.HasPrefix(r.URL.Path, "/v1/")
	return hasKey || slices.ContainsFunc(controlRoots, func(root string) bool { return strings.HasPrefix(r.URL.Path+"/", root) })
}

func (b *Bridge) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if b.isForSandbox(r) {
		b.serveSandbox(w, r)
		return
	}
	known, leave, err := b.Gate.ByToken(w, r, TokenOf(r))
	if err != nil {
		b.turnAway(w, r, err, "E2B_API_KEY is missing or wrong: `forkd e2b env` prints it")
		return
	}
	defer leave()
	dispatch(b.control, w, known)
}

func (b *Bridge) turnAway(w http.ResponseWriter, r *http.Request, err error, advice string) {
	if b.Gate.HangUpAfter(w); errors.Is(err, errdefs.Unauthorized) {
		err = errdefs.Unauthorized.Errorf("%s", advice)
	}
	writeError(w, r, err)
}

// dispatch notes the route for the audit log, and refuses an unknown one in E2B's shape.
func dispatch(routes *http.ServeMux, w http.ResponseWriter, r *http.Request) {
	_, pattern := routes.Handler(r)
	if pattern == "" {
		writeError(w, r, statusError{http.StatusNotImplemented, errdefs.Unsupported.Errorf("forkd does not support %.16s %.200s of E2B's API", r.Method, r.URL.Path)})
		return
	}
	audit.Of(r.Context()).Route = pattern[strings.IndexByte(pattern, '/'):]
	routes.ServeHTTP(w, r)
}

// statusError has a status that its class does not give.
type statusError struct {
	status int
	error
}

func (e statusError) Unwrap() error { return e.error }

// writeError always answers in JSON, which the SDKs parse even where they then ignore it.
func writeError(w http.ResponseWriter, r *http.Request, err error) {
	class := errdefs.ClassOf(err)
	status := httpstatus.Of(class)
	if special, ok := errors.AsType[statusError](err); ok {
		status = special.status
	}
	audit.Of(r.Context()).Code = string(class)
	maps.Copy(w.Header(), (&api.Error{Status: status}).GetHeaders())
	writeJSON(w, status, map[string]any{"code": status, "message": err.Error()})
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	if status == http.StatusNoContent {
		w.WriteHeader(status)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // the client may be gone
}

// reply is an answer with its status, which the SDKs want exactly.
type reply struct {
	status int
	body   any
}

var noContent = reply{status: http.StatusNoContent}

// none is the body of a call that has none.
type none struct{}

// route adds one that takes JSON, or nothing. A field that it does not know is refused, so that no option is dropped in silence.
func route[In any](b *Bridge, routes *http.ServeMux, pattern string, handle func(http.ResponseWriter, *http.Request, In) (reply, error)) {
	routes.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		var in In
		var answer reply
		err := b.decode(w, r, &in)
		if err == nil {
			answer, err = handle(w, r, in)
		}
		if err != nil {
			writeError(w, r, err)
		} else if answer.status != 0 {
			writeJSON(w, answer.status, answer.body)
		}
	})
}

func (b *Bridge) decode(w http.ResponseWriter, r *http.Request, into any) error {
	limit := b.Engine.Config.Limits.RequestBytes
	decoder := json.NewDecoder(http.MaxBytesReader(w, r.Body, limit))
	decoder.DisallowUnknownFields()
	switch err := decoder.Decode(into); {
	case err == nil || err == io.EOF: //nolint:errorlint // it is returned bare
		_, _ = io.Copy(io.Discard, io.LimitReader(r.Body, limit)) // or a hang-up would go unnoticed
		return nil
	case errors.As(err, new(*http.MaxBytesError)):
		return errdefs.TooLarge.Errorf("the request body is over the limit of %d bytes (limits.request_bytes)", limit)
	default:
		return errdefs.Invalid.Errorf("forkd cannot use this request: %.300s", err)
	}
}

func unsupported(what string) error {
	return errdefs.Unsupported.Errorf("forkd does not support %s", what)
}
