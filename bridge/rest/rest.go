// Package rest serves the REST API. A handler decodes, calls core and encodes.
package rest

import (
	"context"
	"log/slog"
	"net/http"
	"reflect"
	"strconv"
	"time"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/bridge/web"
	"github.com/forkd/forkd/core/base/version"
	"github.com/forkd/forkd/core/tenant/audit"
)

// HealthPath is the one route that needs no token.
const HealthPath = "/healthz"

// Handler returns the REST API with its websockets.
func Handler(s *server.Server, tickets *web.Tickets) http.Handler {
	config := huma.DefaultConfig("forkd", version.Version)
	config.DocsPath, config.SchemasPath, config.CreateHooks = "", "", nil
	config.RejectUnknownQueryParameters = true
	config.Components.SecuritySchemes = map[string]*huma.SecurityScheme{"token": {Type: "http", Scheme: "bearer"}}
	config.Security = []map[string][]string{{"token": {}}}
	config.Components.Schemas.RegisterTypeAlias(reflect.TypeFor[api.Checkpoints](), reflect.TypeFor[checkpointsSchema]())
	e, routes := s.Engine, http.NewServeMux()
	m := &mux{server: s, routes: routes, api: humago.New(routes, config), traits: map[string]trait{}, latency: newLatency()}
	tenantHandlers{e}.addRoutes(m)
	addDaemonRoutes(m, e, tickets)
	addLogRoutes(m, e)
	addNodeRoutes(m, e.Cluster)
	addSnapshotRoutes(m, e)
	addSandboxRoutes(m, e)
	guestHandlers{e.Commands}.addRoutes(m)
	addBranchingRoutes(m, e.Sandboxes, e.History)
	addHistoryRoutes(m, e.History)
	addChangeRoutes(m, e.Changes)
	addOutboxRoutes(m, e.Outbox)
	addPackRoutes(m, e)
	addTransferRoutes(m, e)
	addSpaceRoutes(m, e)
	addPoolRoutes(m, e.Pool)
	addWorkspaceRoutes(m, e)
	addFileRoutes(m, e.Commands)
	addVolumeRoutes(m, e.Volumes)
	addVolumeFileRoutes(m, e.Volumes)
	buildHandlers{e.Builds}.addRoutes(m)
	addNetworkRoutes(m, e.Local)
	addProcessRoutes(m, e.Commands)
	addPortRoutes(m, e)
	addProxyRoute(m, e.Ports)
	addWebsocketRoutes(m, e.Sandboxes, e.Ports)
	return m
}

type route struct {
	id, method, path, summary string
	// status is that of success, if it is not 200, or 204 for an empty reply.
	status int
}

type (
	none        struct{}
	body[T any] struct{ Body T }
	// withStatus is a reply whose status depends on how the call went.
	withStatus[T any] struct {
		Status int
		Body   T
	}
	// nameInput and namedCall are for a tenant, a volume or a workspace.
	nameInput struct {
		Name string `path:"name"`
	}
	namedCall[Request any] struct {
		Name string `path:"name"`
		Body Request
	}
)

func register[In, Out any](m *mux, r route, handle func(context.Context, *In) (*Out, error)) {
	operation := huma.Operation{
		OperationID: r.id, Method: r.method, Path: r.path, Summary: r.summary, DefaultStatus: r.status,
		MaxBodyBytes: -1, // the mux has bounded it
	}
	if r.path == HealthPath {
		operation.Security = []map[string][]string{{}}
	}
	if m.has(r.method+" "+r.path, adminOnly) {
		operation.Description = "For the administrator alone"
	}
	if r.method == http.MethodPost && !m.has(r.method+" "+r.path, streamed) {
		operation.Parameters = []*huma.Param{keyParameter, replayOnlyParameter}
	}
	huma.Register(m.api, operation, func(ctx context.Context, in *In) (*Out, error) {
		began := time.Now()
		out, err := handle(ctx, in)
		m.latency.observe(r, began, err)
		slog.Debug("API call", "call", r.id, "took", time.Since(began))
		if err == nil {
			return out, nil
		}
		failure := server.ToAPI(err)
		audit.Of(ctx).Code = string(failure.Code)
		if failure.Status >= http.StatusInternalServerError && ctx.Err() == nil {
			slog.Error("a call failed", "call", r.id, "error", err)
		}
		return nil, failure
	})
}

// registerJSON is register for a route that replies with one JSON value.
func registerJSON[In, Out any](m *mux, r route, handle func(context.Context, *In) (Out, error)) {
	register(m, r, func(ctx context.Context, in *In) (*body[Out], error) {
		out, err := handle(ctx, in)
		return &body[Out]{out}, err
	})
}

// named is an input that has only the name in its path.
type named interface{ name() string }

func (in nameInput) name() string     { return in.Name }
func (in snapshotInput) name() string { return in.Tag }
func (in sandboxInput) name() string  { return in.ID }

// answering makes a handler of a call that takes a name, and of the encoder of its result.
func answering[In named, Result, Out any](call func(context.Context, string) (Result, error), encode func(Result) Out) func(context.Context, *In) (Out, error) {
	return func(ctx context.Context, in *In) (out Out, _ error) {
		result, err := call(ctx, (*in).name())
		if err == nil {
			out = encode(result)
		}
		return out, err
	}
}

// doing is answering for a call that has no result.
func doing[In named](call func(context.Context, string) error) func(context.Context, *In) (*none, error) {
	return func(ctx context.Context, in *In) (*none, error) { return nil, call(ctx, (*in).name()) }
}

// alsoAnswers documents a second status of success for a POST, with the same body as the first.
func (m *mux) alsoAnswers(path string, usual, other int) {
	responses := m.api.OpenAPI().Paths[path].Post.Responses
	responses[strconv.Itoa(other)] = &huma.Response{Description: http.StatusText(other), Content: responses[strconv.Itoa(usual)].Content}
}
