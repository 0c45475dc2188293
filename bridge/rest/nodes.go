package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/cluster"
	"github.com/forkd/forkd/core/errdefs"
)

func addNodeRoutes(m *mux, c *cluster.Cluster) {
	registerJSON(m, route{"list-nodes", http.MethodGet, "/v1/nodes", "List a cluster's nodes; a host that is alone has none", 0}.adminOnly(m),
		func(context.Context, *none) ([]api.Node, error) {
			if c == nil {
				return []api.Node{}, nil
			}
			return encodeAll(c.Nodes(), func(n *cluster.Node) api.Node { return encodeNode(n, c.IsSelf(n)) }), nil
		})
	registerJSON(m, route{"drain", http.MethodPost, "/v1/daemon/drain", "Pause this node's sandboxes, and hand them to other nodes", 0}.adminOnly(m),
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
