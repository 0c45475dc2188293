// Package none is the network backend whose links lead nowhere. It holds
// nothing: the hypervisor provides an isolated link, which ends with its VMM.
package none

import (
	"context"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/network"
)

type backend struct {
	network.UnimplementedNetworkServer
}

// New returns the backend.
func New(plugin.Env) network.NetworkServer { return backend{} }

func (backend) Probe(context.Context, *network.ProbeRequest) (*network.Info, error) {
	return &network.Info{LinkKind: network.LinkKind_LINK_KIND_ISOLATED}, nil
}

func (backend) Prepare(context.Context, *network.Instance) (*network.Link, error) {
	return &network.Link{Kind: network.LinkKind_LINK_KIND_ISOLATED}, nil
}

func (b backend) Bind(ctx context.Context, request *network.PolicyRequest) (*network.Done, error) {
	return b.SetPolicy(ctx, request)
}

// SetPolicy accepts any denial, since nothing is reachable, and no permission.
func (backend) SetPolicy(_ context.Context, request *network.PolicyRequest) (*network.Done, error) {
	if allow := request.GetPolicy().GetAllow(); len(allow) > 0 {
		return nil, errdefs.Unsupported.Errorf("the network backend \"none\" cannot allow %q: its links lead nowhere", allow[0])
	}
	return &network.Done{}, nil
}

func (backend) Release(context.Context, *network.Instance) (*network.Done, error) {
	return &network.Done{}, nil
}

func (backend) List(context.Context, *network.ListRequest) (*network.Instances, error) {
	return &network.Instances{}, nil
}
