// Package e2b serves the protocols of E2B's SDKs: the control plane, and what its sandboxes answer
// on their ports. A handler translates, calls core and translates back. docs/reference/integrations.md says what differs.
package e2b

import (
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant/audit"
)

// Bridge is an http.Handler for the requests that it Owns.
type Bridge struct {
	*server.Server
	control, envd, interpreter mux
	searching                  sync.Mutex
}

// controlPlane answers the calls that take an API key.
type controlPlane struct {
	*server.Server
	control mux
	builds  templateBuilds
}

// guestServer answers for the daemon and the interpreter that E2B's guests have.
type guestServer struct {
	*server.Server
	envd, interpreter mux
	// watching keeps a sandbox within maxWatchers.
	watching sync.Mutex
	watchers keyed.Table[*watcher]
	// runs has the means to interrupt what each context is running.
	runs keyed.Table[func()]
}

// New returns the bridge.
func New(s *server.Server) *Bridge {
	newMux := func() mux { return mux{http.NewServeMux(), s.Engine.Config.Limits.RequestBytes} }
	p, g := &controlPlane{Server: s, control: newMux(), builds: templateBuilds{byID: map[string]*requestedBuild{}}}, &guestServer{Server: s, envd: newMux(), interpreter: newMux()}
	p.sandboxRoutes()
	p.snapshotRoutes()
	p.templateRoutes()
	p.nameRoutes()
	g.processRoutes()
	g.filesystemRoutes()
	g.watchRoutes()
	g.transferRoutes()
	g.interpreterRoutes()
	return &Bridge{Server: s, control: p.control, envd: g.envd, interpreter: g.interpreter}
}

var controlRoots = []string{"/sandboxes/", "/v2/sandboxes/", "/snapshots/", "/templates/", "/v2/templates/", "/v3/templates/"}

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
	} else if r.Method == http.MethodPut && strings.HasPrefix(r.URL.Path, uploadsPath) {
		b.receiveFiles(w, r)
		return
	}
	known, leave, err := b.Authenticate(w, r, TokenOf(r))
	if err != nil {
		reject(w, r, err, "E2B_API_KEY is missing or wrong: `forkd e2b env` prints it")
		return
	}
	defer leave()
	b.control.dispatch(w, known)
}

func reject(w http.ResponseWriter, r *http.Request, err error, advice string) {
	if server.HangUpAfter(w); errors.Is(err, errdefs.Unauthorized) {
		err = errdefs.Unauthorized.Errorf("%s", advice)
	}
	WriteError(w, r, err)
}

type mux struct {
	*http.ServeMux
	maxBody int64
}

// dispatch refuses an unknown route in E2B's shape.
func (m mux) dispatch(w http.ResponseWriter, r *http.Request) {
	if server.Match(m.ServeMux, r) == "" {
		WriteError(w, r, statusError{http.StatusNotImplemented, errdefs.Unsupported.Errorf("forkd does not support %.16s %.200s of E2B's API", r.Method, r.URL.Path)})
		return
	}
	m.ServeHTTP(w, r)
}

// statusError has a status that its class does not give.
type statusError struct {
	status int
	error
}

func (e statusError) Unwrap() error { return e.error }

// WriteError always answers in JSON, which the SDKs parse even where they then ignore it.
func WriteError(w http.ResponseWriter, r *http.Request, err error) {
	failure := server.ToAPI(err)
	if special, ok := errors.AsType[statusError](err); ok {
		failure.Status = special.status
	}
	audit.Of(r.Context()).Code = string(failure.Code)
	maps.Copy(w.Header(), failure.GetHeaders())
	writeJSON(w, failure.Status, map[string]any{"code": failure.Status, "message": err.Error()})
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
func route[In any](routes mux, pattern string, handle func(http.ResponseWriter, *http.Request, In) (reply, error)) {
	routes.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		var in In
		var answer reply
		err := routes.decode(w, r, &in)
		if err == nil {
			answer, err = handle(w, r, in)
		}
		answer.send(w, r, err)
	})
}

// send sends the error if there is one. The zero reply is that of a handler that has answered itself.
func (answer reply) send(w http.ResponseWriter, r *http.Request, err error) {
	if err != nil {
		WriteError(w, r, err)
	} else if answer.status != 0 {
		writeJSON(w, answer.status, answer.body)
	}
}

func (m mux) decode(w http.ResponseWriter, r *http.Request, into any) error {
	decoder := json.NewDecoder(http.MaxBytesReader(w, r.Body, m.maxBody))
	decoder.DisallowUnknownFields()
	switch err := decoder.Decode(into); {
	case err == nil || err == io.EOF: //nolint:errorlint // it is returned bare
		_, _ = io.Copy(io.Discard, io.LimitReader(r.Body, m.maxBody)) // or a hang-up would go unnoticed
		return nil
	case errors.As(err, new(*http.MaxBytesError)):
		return errdefs.TooLarge.Errorf("the request body is over the limit of %d bytes (limits.request_bytes)", m.maxBody)
	default:
		return errdefs.Invalid.Errorf("forkd cannot use this request: %.300s", err)
	}
}

func unsupported(what string) error {
	return errdefs.Unsupported.Errorf("forkd does not support %s", what)
}
