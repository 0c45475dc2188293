package sandbox

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/idempotency"
	"github.com/forkd/forkd/core/vm/admission"
)

// Order is a spawn or a fork that any node can carry out, in whole or in part.
type Order struct {
	Caller string
	Call   idempotency.ID
	// Snapshot is zero for a checkpoint, which only the node of the sandbox Beside has, under Model.SnapshotTag.
	Snapshot snapshot.Stored
	Beside   string
	Platform snapshot.Platform
	// Remakeable means that nodes of another platform can take it too.
	Remakeable bool
	Spec       Spec
	// Like and Model are as in startChildren.
	Like, Model Record
	// Again means that this node has a share of the same order already.
	Again bool
}

// Use is what all its children count for.
func (o Order) Use() (use admission.Use) {
	like := o.Like
	like.Limits = o.Spec.limitsOr(like.Limits)
	for range o.Spec.Count {
		use = use.Plus(like.use())
	}
	return use
}

// Wait is how long the order may queue.
func (o Order) Wait() time.Duration { return *cmp.Or(o.Spec.Wait, &o.Like.Wait) }

var checkpointTag = regexp.MustCompile(`^checkpoint-(sb-[0-9a-f]+)-\d+$`)

// OwnerOfCheckpoint returns the sandbox that a tag names, if it has the form of a checkpoint's.
func OwnerOfCheckpoint(tag string) string {
	if found := checkpointTag.FindStringSubmatch(tag); found != nil {
		return found[1]
	}
	return ""
}

func (m *Manager) spread(ctx context.Context, tag string, spec Spec) ([]Status, error) {
	if err := m.check(spec); err != nil {
		return nil, err
	}
	order := Order{Caller: tenant.Caller(ctx), Call: idempotency.Of(ctx), Spec: spec, Model: Record{SnapshotTag: tag, Reseed: true, Egress: spec.Inherited}}
	listing, err := m.parts.Snapshots.Resolve(ctx, tag)
	if listing.Root.Size == 0 && OwnerOfCheckpoint(tag) != "" {
		order.Beside = OwnerOfCheckpoint(tag)
	} else if err != nil {
		return nil, err
	} else {
		order.Snapshot, order.Platform = snapshot.Stored{ID: listing.Manifest.ID, Root: listing.Root}, listing.Manifest.Hypervisor
		order.Remakeable = listing.Manifest.Remakeable
	}
	order.Like = Record{Tenant: order.Caller, VCPUs: listing.Manifest.Machine.VCPUs, MemoryMiB: listing.Manifest.Machine.MemoryMiB}
	return m.parts.Fleet.Spread(ctx, order)
}

// mustSpill reports whether a fork has no room beside its source, and can do without being there.
func (m *Manager) mustSpill(source Record, spec Spec) bool {
	if m.parts.Fleet == nil || spec.birth != nil || spec.Tentative || source.Tentative || len(source.Volumes)+len(spec.Volumes) > 0 {
		return false
	}
	room := m.parts.Gate.Capacity().Room
	return room != nil && *room < spec.Count
}

func (m *Manager) spill(ctx context.Context, like Record, spec Spec, take func() (*snapshot.Manifest, Record, error)) ([]Status, error) {
	if err := m.check(spec); err != nil {
		return nil, err
	}
	manifest, model, err := take()
	if err != nil {
		return nil, err
	}
	defer m.parts.Snapshots.Release(ctx, manifest.Hold())
	model.leaveMergeBases()
	stored, err := m.parts.Snapshots.Export(ctx, manifest.ID)
	if err != nil {
		return nil, err
	}
	return m.parts.Fleet.Spread(ctx, Order{Caller: tenant.Caller(ctx), Call: idempotency.Of(ctx), Snapshot: stored, Platform: manifest.Hypervisor, Spec: spec, Like: like, Model: model})
}

// ErrRepeated is for an order whose call has sandboxes on this node already.
var ErrRepeated = errors.New("this call was carried out before")

// Fulfil starts an order's children on this node. It never queues, since other nodes' shares may be waiting for it.
func (m *Manager) Fulfil(ctx context.Context, order Order) ([]Status, error) {
	ctx = idempotency.With(tenant.As(ctx, order.Caller), order.Call)
	if !order.Again && m.startedBy(ctx) != nil {
		return nil, errdefs.Conflict.Errorf("%w", ErrRepeated)
	}
	var manifest *snapshot.Manifest
	var err error
	if order.Snapshot.Root.Size > 0 {
		manifest, err = m.parts.Snapshots.Import(ctx, order.Snapshot)
	} else {
		manifest, err = m.parts.Snapshots.Acquire(ctx, order.Model.SnapshotTag)
	}
	if err != nil {
		return nil, err
	}
	order.Spec.atOnce, order.Like.VCPUs, order.Like.MemoryMiB = true, manifest.Machine.VCPUs, manifest.Machine.MemoryMiB
	return m.startFrom(ctx, manifest, order.Like, order.Model, order.Spec)
}

// Cancel kills what Fulfil has started.
func (m *Manager) Cancel(ctx context.Context, ids []string) error {
	records := make([]Record, len(ids))
	for i, id := range ids {
		records[i].ID = id
	}
	return m.killAll(tenant.As(ctx, tenant.Admin), records)
}
