// Package rest serves the REST API. A handler decodes, calls core and encodes.
package rest

import (
	"context"
	"crypto/sha256"
	"log/slog"
	"net/http"
	"strconv"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/e2b"
	"github.com/forkd/forkd/bridge/web"
	"github.com/forkd/forkd/core/base/version"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/tenant/audit"
)

// Options are what the API serves.
type Options struct {
	Engine *engine.Engine
	Token  string
	// Lifetime ends the work that outlasts its request.
	Lifetime context.Context
	// Stop asks the daemon to shut down.
	Stop func()
}

type server struct {
	Options
	api     huma.API
	guard   *guard
	latency latency
	tickets web.Tickets
}

// Handler returns the whole API.
func Handler(options Options) http.Handler {
	routes := http.NewServeMux()
	config := huma.DefaultConfig("forkd", version.Version)
	config.DocsPath, config.SchemasPath, config.CreateHooks = "", "", nil
	config.RejectUnknownQueryParameters = true
	config.Components.SecuritySchemes = map[string]*huma.SecurityScheme{"token": {Type: "http", Scheme: "bearer"}}
	config.Security = []map[string][]string{{"token": {}}}
	describeCheckpoints(config.Components.Schemas)
	s := &server{Options: options, api: humago.New(routes, config), latency: newLatency()}
	e := options.Engine
	s.guard = &guard{
		routes: routes, tokenHash: sha256.Sum256([]byte(options.Token)), tenants: e.Tenants, calls: &e.Calls, traits: map[string]trait{},
		maxBody: e.Config.Limits.RequestBytes, open: openCalls{limit: e.Config.Limits.OpenCalls, byTenant: map[string]int{}},
	}
	s.tenantRoutes()
	s.daemonRoutes()
	s.nodeRoutes()
	s.snapshotRoutes()
	s.sandboxRoutes()
	s.guestRoutes()
	s.branchingRoutes()
	s.historyRoutes()
	s.changeRoutes()
	s.outboxRoutes()
	s.packRoutes()
	s.transferRoutes()
	s.poolRoutes()
	s.workspaceRoutes()
	s.fileRoutes()
	s.volumeRoutes()
	s.buildRoutes()
	s.networkRoutes()
	s.processRoutes()
	s.portRoutes()
	s.proxyRoutes()
	s.websocketRoutes()
	s.dashboardRoutes()
	dashboard, guarded := web.Handler(&s.tickets), s.audited(s.guard)
	own := s.withSites(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if needsNoToken := web.Owns(r) || r.URL.Path == healthPath; needsNoToken && r.ContentLength != 0 {
			hangUpAfter(w)
		}
		if web.Owns(r) {
			dashboard.ServeHTTP(w, r)
		} else {
			guarded.ServeHTTP(w, r)
		}
	}))
	foreign := e2b.New(e2b.Options{Engine: e, Gate: s.guard, Key: options.Token, Lifetime: options.Lifetime})
	auditedForeign := s.audited(foreign)
	return s.routed(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if foreign.Owns(r) {
			auditedForeign.ServeHTTP(w, r)
		} else {
			own.ServeHTTP(w, r)
		}
	}), foreign)
}

type route struct {
	id, method, path, summary string
	// status is that of success, if it is not 200, or 204 for an empty reply.
	status int
}

// streamed leaves the route's request body unread and unbounded, for a handler that takes it as a stream.
func (r route) streamed(s *server) route { return r.with(s, isStreamed) }

type (
	none        struct{}
	body[T any] struct{ Body T }
)

func register[In, Out any](s *server, r route, handle func(context.Context, *In) (*Out, error)) {
	operation := huma.Operation{
		OperationID: r.id, Method: r.method, Path: r.path, Summary: r.summary, DefaultStatus: r.status,
		MaxBodyBytes: -1, // the guard has bounded it
	}
	if r.path == healthPath {
		operation.Security = []map[string][]string{{}}
	}
	if r.method == http.MethodPost && !s.guard.has(r.method+" "+r.path, isStreamed) {
		operation.Parameters = []*huma.Param{keyParameter, replayOnlyParameter}
	}
	huma.Register(s.api, operation, func(ctx context.Context, in *In) (*Out, error) {
		began := time.Now()
		out, err := handle(ctx, in)
		s.latency.observe(r, began, err)
		slog.Debug("API call", "call", r.id, "took", time.Since(began))
		if err == nil {
			return out, nil
		}
		failure := toAPI(err)
		audit.Of(ctx).Code = string(failure.Code)
		if failure.Status >= http.StatusInternalServerError && ctx.Err() == nil {
			slog.Error("a call failed", "call", r.id, "error", err)
		}
		return nil, failure
	})
}

// registerJSON is register for a route that replies with one JSON value.
func registerJSON[In, Out any](s *server, r route, handle func(context.Context, *In) (Out, error)) {
	register(s, r, func(ctx context.Context, in *In) (*body[Out], error) {
		out, err := handle(ctx, in)
		return &body[Out]{out}, err
	})
}

// alsoAnswers documents a second status of success for a POST, with the same body as the first.
func (s *server) alsoAnswers(path string, usual, other int) {
	responses := s.api.OpenAPI().Paths[path].Post.Responses
	responses[strconv.Itoa(other)] = &huma.Response{Description: http.StatusText(other), Content: responses[strconv.Itoa(usual)].Content}
}

func (s *server) daemonRoutes() {
	registerJSON(s, route{"health", http.MethodGet, healthPath, "Whether the daemon is up", 0},
		func(context.Context, *none) (api.Health, error) { return api.Health{OK: true}, nil })
	registerJSON(s, route{"version", http.MethodGet, "/version", "The daemon's version", 0},
		func(context.Context, *none) (api.Version, error) {
			return api.Version{Version: version.Version, API: "v1"}, nil
		})
	register(s, route{"metrics", http.MethodGet, "/metrics", "Prometheus metrics", 0}.adminOnly(s), newMetrics(s.Engine, s.latency).serve)
	register(s, route{"stop-daemon", http.MethodPost, "/v1/daemon/stop", "Stop the daemon; sandboxes run on", http.StatusAccepted}.adminOnly(s),
		func(context.Context, *none) (*none, error) {
			s.Stop()
			return nil, nil
		})
}
