package cluster

import (
	"context"
	"errors"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/idempotency"
	"github.com/forkd/forkd/core/vm/admission"
)

// order is a spawn or a fork that any node can carry out, in whole or in part. Nodes of different releases exchange it as JSON.
type order struct {
	Caller string
	Call   idempotency.ID
	// Snapshot is zero for a checkpoint, which only the node of the sandbox Beside has, under Model.SnapshotTag.
	Snapshot snapshot.Stored
	Beside   string
	Platform snapshot.Platform
	// Remakeable means that nodes of another platform can take it too.
	Remakeable bool
	Spec       sandbox.Request
	// Model has the children's defaults, and Like their owner, their size, and their default limits and wait.
	Like, Model sandbox.Record
	// Again means that this node has a share of the same order already.
	Again bool
}

func newOrder(ctx context.Context, request sandbox.Request, defaults sandbox.Record) order {
	return order{Caller: tenant.Caller(ctx), Call: idempotency.Of(ctx), Spec: request, Like: defaults, Model: defaults}
}

// use is what all its children count for.
func (o order) use() (use admission.Use) {
	for range o.Spec.Count {
		use = use.Plus(o.Spec.Sized(o.Like).Use())
	}
	return use
}

func (o order) wait() time.Duration { return o.Spec.Sized(o.Like).Wait }

// errRepeated is for an order whose call has sandboxes on this node already.
var errRepeated = errors.New("this call was carried out before")

// startHere never queues, since other nodes' shares may be waiting for it.
func (c *Cluster) startHere(ctx context.Context, o order) (_ []sandbox.Status, err error) {
	ctx = idempotency.With(tenant.As(ctx, o.Caller), o.Call)
	if !o.Again && c.Sandboxes.StartedBy(ctx) != nil {
		return nil, errdefs.Conflict.Errorf("%w", errRepeated)
	} else if err := c.Sandboxes.Check(o.Spec); err != nil {
		return nil, err
	}
	var manifest *snapshot.Manifest
	if o.Snapshot.Root.Size > 0 {
		manifest, err = c.Snapshots.Import(ctx, o.Snapshot)
	} else {
		manifest, err = c.Snapshots.Acquire(ctx, o.Model.SnapshotTag)
	}
	if err != nil {
		return nil, err
	}
	defer c.Snapshots.Release(ctx, manifest.Ref())
	o.Spec.AtOnce, o.Model.Tenant, o.Model.Limits, o.Model.Wait = true, o.Like.Tenant, o.Like.Limits, o.Like.Wait
	return c.Sandboxes.SpawnFrom(ctx, manifest, o.Model, o.Spec)
}

func (c *Cluster) killAll(ctx context.Context, ids []string) error {
	return c.Sandboxes.KillAll(tenant.As(ctx, tenant.Admin), ids)
}
