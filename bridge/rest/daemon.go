package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/bridge/web"
	"github.com/forkd/forkd/core/base/version"
	"github.com/forkd/forkd/core/cluster"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox/pool"
)

func addDaemonRoutes(m *mux, e *engine.Engine, tickets *web.Tickets) {
	registerJSON(m, route{"health", http.MethodGet, HealthPath, "Whether the daemon is up", 0},
		func(context.Context, *none) (api.Health, error) { return api.Health{OK: true}, nil })
	registerJSON(m, route{"version", http.MethodGet, "/version", "The daemon's version", 0},
		func(context.Context, *none) (api.Version, error) {
			return api.Version{Version: version.Version, API: "v1"}, nil
		})
	registry := newRegistry(e, m.latency)
	register(m, route{"metrics", http.MethodGet, "/metrics", "Prometheus metrics", 0}.with(m, adminOnly),
		func(context.Context, *none) (*metricsReply, error) { return gather(registry) })
	register(m, route{"stop-daemon", http.MethodPost, "/v1/daemon/stop", "Stop the daemon; sandboxes run on", http.StatusAccepted}.with(m, adminOnly),
		func(context.Context, *none) (*none, error) {
			m.server.Stop()
			return nil, nil
		})
	registerJSON(m, route{"dashboard-link", http.MethodPost, "/v1/dashboard/links", "Make a link that signs a browser in as the caller, once", http.StatusCreated},
		func(_ context.Context, in *rawRequest) (api.DashboardLink, error) {
			token, _ := server.BearerToken(in.request)
			return api.DashboardLink{Path: web.Path + "#ticket=" + tickets.Issue(token)}, nil
		})
}

func addNodeRoutes(m *mux, c *cluster.Cluster) {
	registerJSON(m, route{"list-nodes", http.MethodGet, "/v1/nodes", "List a cluster's nodes; a host that is alone has none", 0}.with(m, adminOnly),
		func(context.Context, *none) ([]api.Node, error) {
			if c == nil {
				return []api.Node{}, nil
			}
			return encodeAll(c.Nodes(), func(n *cluster.Node) api.Node { return encodeNode(n, c.IsSelf(n)) }), nil
		})
	registerJSON(m, route{"drain", http.MethodPost, "/v1/daemon/drain", "Pause this node's sandboxes, and hand them to other nodes", 0}.with(m, adminOnly),
		func(ctx context.Context, in *body[*api.DrainRequest]) (api.DrainResult, error) {
			if c == nil {
				return api.DrainResult{}, errdefs.Unsupported.Errorf("this daemon is in no cluster: `forkd stop --pause` keeps its sandboxes through a reboot")
			}
			drained, err := c.Drain(ctx, valueOr(in.Body, api.DrainRequest{}).IfCordoned)
			return api.DrainResult{Moved: append([]string{}, drained.Moved...), Stayed: append([]string{}, drained.Stayed...)}, err
		})
}

func encodeNode(n *cluster.Node, self bool) api.Node {
	encoded := api.Node{
		Name: n.Name, Self: self, State: api.NodeReady, Address: n.Address,
		Hypervisor: n.Platform.Name, CPU: n.Platform.CPU, CPUs: n.CPUs, Running: n.Running, FreeSandboxes: n.Capacity, Cached: len(n.Cached),
	}
	switch {
	case n.IsLost():
		encoded.State = api.NodeLost
	case n.Restarting:
		encoded.State = api.NodeRestarting
	case n.Draining:
		encoded.State = api.NodeDraining
	}
	return encoded
}

func addPoolRoutes(m *mux, pools *pool.Pool) {
	registerJSON(m, route{"list-pools", http.MethodGet, "/v1/pools", "List the warm pools", 0}.with(m, adminOnly),
		func(context.Context, *none) ([]api.Pool, error) {
			return encodeAll(pools.List(), encodePool), nil
		})
	registerJSON(m, route{"set-pool-size", http.MethodPut, "/v1/pools/{tag}", "Say how many children of a snapshot to keep ready", 0}.with(m, adminOnly),
		func(_ context.Context, in *snapshotCall[api.PoolRequest]) (api.Pool, error) {
			status, err := pools.SetSize(in.Tag, in.Body.Size)
			return encodePool(status), err
		})
}

func encodePool(status pool.Status) api.Pool {
	pool := api.Pool{Tag: status.Tag, Size: status.Size, Ready: status.Ready}
	if status.Fault != nil {
		pool.Warning = status.Fault.Error()
	}
	return pool
}
