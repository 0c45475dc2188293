package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/workspace"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/snapshot/transfer"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// SpawnOptions bound what a spawn waits for. With the zero value it waits for all.
type SpawnOptions struct {
	// BuildWait bounds the wait for a shipped template's first build, which then goes on.
	BuildWait time.Duration
	// NoRemakeWait starts the remake of a stale snapshot, and fails with a conflict.
	NoRemakeWait bool
}

// Spawn starts children of a snapshot. It first builds a shipped template that has not been used before.
func (e *Engine) Spawn(ctx context.Context, tag string, request sandbox.Request, options SpawnOptions) ([]sandbox.Status, error) {
	building, cancel := ctx, func() {}
	if options.BuildWait > 0 {
		building, cancel = context.WithTimeout(ctx, options.BuildWait)
	}
	defer cancel()
	if err := e.Builds.Ensure(building, tag); err != nil && errors.Is(building.Err(), context.DeadlineExceeded) {
		return nil, errdefs.Unavailable.Errorf("the template %s is being built for its first use, which takes minutes: try again, or wait with `forkd run --tag %[1]s -- true`", tag)
	} else if err != nil {
		return nil, err
	}
	// In a cluster, the nodes that get the children may need no remake.
	if options.NoRemakeWait && !request.Cold && request.Size == (snapshot.Size{}) && e.Cluster == nil && e.Builds.RemakeInBackground(ctx, tag, *cmp.Or(request.Wait, new(time.Duration))) {
		return nil, errdefs.Conflict.Errorf("snapshot %s is being remade for this host: follow its log, and call again", tag)
	}
	return e.Sandboxes.Spawn(ctx, tag, request)
}

// CreateWorkspace builds a shipped template as Spawn does.
func (e *Engine) CreateWorkspace(ctx context.Context, name, tag string, limits cgroup.Limits) (workspace.Workspace, error) {
	if err := e.Builds.Ensure(ctx, tag); err != nil {
		return workspace.Workspace{}, err
	}
	return e.Workspaces.Create(ctx, name, tag, limits)
}

// DeleteSnapshot also stops the tag's build, and then succeeds even if there is no snapshot yet.
func (e *Engine) DeleteSnapshot(ctx context.Context, tag string, descendants snapshot.Descendants) error {
	wasBuilding := e.Builds.Abandon(ctx, tag)
	err := e.Snapshots.Delete(ctx, tag, descendants)
	if wasBuilding && errors.Is(err, errdefs.NotFound) {
		return nil
	}
	return err
}

// Collect removes from a store what no snapshot or stored sandbox needs.
func (e *Engine) Collect(ctx context.Context, t snapshot.Transfer, dryRun bool) (transfer.Collected, error) {
	if e.Cluster != nil && strings.TrimRight(t.URL, "/") == strings.TrimRight(e.Config.Cluster.Store, "/") {
		return e.Cluster.Collect(ctx, dryRun)
	}
	store, err := objstore.OpenPath(t.URL, t.Access)
	if err != nil {
		return transfer.Collected{}, err
	}
	return transfer.Collect(ctx, store, dryRun, func(_ context.Context, names []string) (transfer.Needs, error) {
		if slices.ContainsFunc(names, membership.IsClusterName) {
			return transfer.Needs{}, errdefs.Conflict.Errorf("%s is a cluster's store: run this on one of its nodes, with the URL of its cluster.store", t.URL)
		}
		return transfer.Needs{Snapshots: names}, nil
	})
}
