package cluster

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/cluster/peer"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/snapshot/transfer"
)

const collectInterval = time.Hour

// holdings are what a node, or the API server, counts on finding in the store.
type holdings struct {
	Snapshots []snapshot.Stored `json:"snapshots"`
	Sandboxes []string          `json:"sandboxes"`
	bundles   []objstore.Object
}

func (c *Cluster) holdings() (own holdings) {
	for _, s := range c.Sandboxes.All() {
		record := s.Record()
		if own.Sandboxes = append(own.Sandboxes, record.ID); record.Remote != nil {
			own.Snapshots = append(own.Snapshots, record.Remote.Head, record.Remote.Origin)
		}
	}
	// After the sandboxes, since one forgets what is remote only once that is in the catalog.
	own.Snapshots = append(own.Snapshots, c.Snapshots.Copies.Held()...)
	return own
}

// collectRegularly runs on every node, and works on one.
func (c *Cluster) collectRegularly() {
	for ctxutil.Sleep(c.Lifetime, collectInterval) == nil {
		if !c.IsSelf(c.Members.Elect("collection", (*Node).IsSchedulable)) {
			continue
		}
		collected, err := c.Collect(c.Lifetime, false)
		if membership.Warn(c.Lifetime, "collecting the store's garbage", err); err == nil && collected.Names+collected.Objects > 0 {
			slog.Info("collected the store's garbage", "names", collected.Names, "bytes", collected.Bytes)
		}
	}
}

// Collect removes from the cluster's store what no tag, stored sandbox or node needs. Every node that is not lost must answer.
func (c *Cluster) Collect(ctx context.Context, dryRun bool) (transfer.Collected, error) {
	store, err := objstore.OpenPath(c.Config.Cluster.Store, c.StoreOf("").Access)
	if err := errors.Join(err, c.RequireAPI("a collection")); err != nil {
		return transfer.Collected{}, err
	}
	return transfer.Collect(ctx, store, dryRun, c.needs)
}

func (c *Cluster) needs(ctx context.Context, names []string) (needs transfer.Needs, err error) {
	var all []holdings
	// The nodes are asked twice, since a sandbox passes from a node to the API server, and from there to a node.
	for _, ask := range []func(context.Context) ([]holdings, error){c.askNodes, c.askAPI, c.askNodes} {
		answers, err := ask(ctx)
		if err != nil {
			return needs, err
		}
		all = append(all, answers...)
	}
	isSnapshot, roots := map[string]bool{}, map[objstore.Object]bool{}
	for _, held := range all {
		for _, stored := range held.Snapshots {
			isSnapshot[stored.ID], roots[stored.Root] = true, true
		}
		for _, id := range held.Sandboxes {
			isSnapshot[id] = false
		}
		needs.Objects = append(needs.Objects, held.bundles...)
	}
	delete(roots, objstore.Object{})
	needs.Roots = slices.Collect(maps.Keys(roots))
	for _, name := range names {
		if whole, isHeld := isSnapshot[name]; whole || !membership.IsClusterName(name) { // or somebody has pushed it there
			needs.Snapshots = append(needs.Snapshots, name)
		} else if isHeld {
			needs.Others = append(needs.Others, name)
		}
	}
	return needs, nil
}

func (c *Cluster) askNodes(ctx context.Context) ([]holdings, error) {
	if err := c.Members.Leases.Reload(ctx); err != nil {
		return nil, err
	}
	type answer struct {
		holdings
		err error
	}
	all := []holdings{c.holdings()}
	for _, got := range peer.Each(slices.DeleteFunc(c.Members.Others(), (*Node).IsLost), func(n *Node) (a answer) {
		a.err = c.Peers.Ask(ctx, n, "holdings", struct{}{}, &a.holdings)
		return a
	}) {
		if got.err != nil {
			return nil, errdefs.Unavailable.Errorf("a collection must hear from every node, and each must be of a release that has it: %w", got.err)
		}
		all = append(all, got.holdings)
	}
	return all, nil
}

func (c *Cluster) askAPI(ctx context.Context) (_ []holdings, err error) {
	var held holdings
	if held.Snapshots, err = c.Tags.Stored(ctx); err == nil {
		err = c.Migrator.Records.Reload(ctx)
	}
	if err != nil {
		return nil, err
	}
	for id, record := range c.Migrator.Records.All() {
		if held.Sandboxes = append(held.Sandboxes, id); !record.Stored {
			continue
		}
		bundle, err := c.Migrator.ReadBundle(ctx, id, record.Bundle)
		if errors.Is(err, objstore.ErrDamaged) { // nothing can be reached through it
			continue
		} else if err != nil {
			return nil, err
		}
		held.Snapshots, held.bundles = append(held.Snapshots, bundle.Record.Remote.Head, bundle.Record.Remote.Origin), append(held.bundles, record.Bundle)
	}
	return []holdings{held}, nil
}
