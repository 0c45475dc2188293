package engine

import (
	"context"
	"errors"

	"github.com/forkd/forkd/core/cluster"
	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/volume"
)

// connect returns nothing for a host that is alone.
func (e *Engine) connect(ctx context.Context) (snapshot.Directory, error) {
	if e.Config.Cluster.Store == "" {
		return nil, membership.RefuseAlone(e.Config.DataDir)
	}
	sandboxes, sandboxesErr := sandbox.Records(e.store).All()
	volumes, volumesErr := volume.Records(e.store).All()
	err := errors.Join(sandboxesErr, volumesErr)
	if err == nil {
		e.Cluster, err = cluster.Connect(ctx, e.Config, len(sandboxes)+len(volumes)+len(e.Tenants.List()) > 0)
	}
	if err != nil {
		return nil, err
	}
	e.Tenants.Join(e.Cluster.Accounts)
	return e.Cluster.Tags, nil
}
