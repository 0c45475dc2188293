package cluster

import (
	"context"
	"errors"
	"log/slog"
	"slices"

	"github.com/forkd/forkd/core/cluster/migration"
	"github.com/forkd/forkd/core/cluster/placement"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/idempotency"
)

// Service wraps a node's own sandbox service, so that its calls cover the whole cluster.
// Calls about one sandbox are routed to that sandbox's node before they get here.
type Service struct {
	sandbox.Service
	c *Cluster
}

// repeated returns the children that this very call has started already, if this node has any of them.
func (s Service) repeated(ctx context.Context, request sandbox.Request) []sandbox.Status {
	statuses := s.c.Sandboxes.StartedBy(ctx)
	if len(statuses) > 0 && len(statuses) < request.Count {
		return s.startedBy(ctx)
	}
	return statuses
}

func (s Service) startedBy(ctx context.Context) []sandbox.Status {
	return s.List(ctx, sandbox.Query{Call: idempotency.Of(ctx), Measured: true})
}

func (s Service) spread(ctx context.Context, order placement.Order) ([]sandbox.Status, error) {
	order.Caller, order.Call = tenant.Caller(ctx), idempotency.Of(ctx)
	children, err := s.c.scheduler.Spread(ctx, order)
	if errors.Is(err, placement.ErrRepeated) {
		return s.startedBy(ctx), nil
	}
	return children, err
}

// Spawn spreads the children over the nodes.
func (s Service) Spawn(ctx context.Context, tag string, request sandbox.Request) ([]sandbox.Status, error) {
	if request.Pinned {
		return s.Service.Spawn(ctx, tag, request)
	} else if earlier := s.repeated(ctx, request); earlier != nil {
		return earlier, nil
	} else if err := s.c.Sandboxes.Check(request); err != nil {
		return nil, err
	}
	defaults := sandbox.Defaults(tenant.Caller(ctx), tag, request)
	order := placement.Order{Spec: request, Like: defaults, Model: defaults}
	listing, err := s.c.Snapshots.Resolve(ctx, tag)
	if listing.Root.Size == 0 && history.OwnerOfCheckpoint(tag) != "" {
		order.Beside = history.OwnerOfCheckpoint(tag)
	} else if err != nil {
		return nil, err
	} else {
		order.Snapshot, order.Platform = snapshot.Stored{ID: listing.Manifest.ID, Root: listing.Root}, listing.Manifest.Hypervisor
		order.Remakeable = listing.Manifest.Remakeable
	}
	order.Like.VCPUs, order.Like.MemoryMiB = listing.Manifest.Machine.VCPUs, listing.Manifest.Machine.MemoryMiB
	return s.spread(ctx, order)
}

// Fork keeps the children beside their source if they fit there, or need to be there. Otherwise it spreads them.
func (s Service) Fork(ctx context.Context, id string, request sandbox.Request) ([]sandbox.Status, error) {
	if earlier := s.repeated(ctx, request); earlier != nil {
		return earlier, nil
	}
	parent, err := s.c.Sandboxes.Find(ctx, id)
	if err != nil {
		return nil, err
	}
	like, capacity := parent.Record(), s.c.Admission.Capacity().Vacancies
	if capacity == nil || *capacity >= request.Count || request.Tentative || like.Tentative || len(like.Volumes)+len(request.Volumes) > 0 {
		return s.Service.Fork(ctx, id, request)
	} else if err := s.c.Sandboxes.Check(request); err != nil {
		return nil, err
	}
	source, err := parent.ForkSource(ctx, request)
	if err != nil {
		return nil, err
	}
	defer source.Release()
	order := placement.Order{Spec: request, Like: like, Model: migration.WithoutMergeBases(source.Defaults), Platform: source.Snapshot.Hypervisor}
	if order.Snapshot, err = s.c.Snapshots.Copies.Export(ctx, source.Snapshot.ID); err != nil {
		return nil, err
	}
	return s.spread(ctx, order)
}

// Get also describes a sandbox whose node was lost, as Record does.
func (s Service) Get(ctx context.Context, id string) (sandbox.Status, error) {
	status, err := s.Service.Get(ctx, id)
	if orphan, ok := errors.AsType[orphanError](err); ok {
		return sandbox.Status{Record: orphan.record}, nil
	}
	return status, err
}

// Record is Get without the cost of measuring the VM.
func (s Service) Record(ctx context.Context, id string) (sandbox.Record, error) {
	record, err := s.Service.Record(ctx, id)
	if orphan, ok := errors.AsType[orphanError](err); ok {
		return orphan.record, nil
	}
	return record, err
}

// Kill leaves a tombstone for a sandbox whose node was lost.
func (s Service) Kill(ctx context.Context, id string) error {
	err := s.Service.Kill(ctx, id)
	if _, ok := errors.AsType[orphanError](err); ok {
		return s.c.inventory.tombstone(ctx, id)
	}
	return err
}

// List asks every node. A sandbox that is on its way between two is listed once.
func (s Service) List(ctx context.Context, query sandbox.Query) []sandbox.Status {
	query.Caller = tenant.Caller(ctx)
	statuses := s.c.inventory.selectAll(ctx, query)
	slices.SortStableFunc(statuses, sandbox.OldestFirst)
	return slices.CompactFunc(statuses, func(a, b sandbox.Status) bool { return a.ID == b.ID })
}

// Renew passes on the renewals for other nodes' sandboxes.
func (s Service) Renew(ctx context.Context, ids []string) []string {
	return s.c.inventory.renew(ctx, s.Service.Renew(ctx, ids))
}

// Pause also stores the sandbox. If that fails, the pause has still succeeded, and storing is tried again later.
func (s Service) Pause(ctx context.Context, id string) (sandbox.Status, error) {
	status, err := s.Service.Pause(ctx, id)
	if err != nil || status.Ownership == sandbox.Stored {
		return status, err
	} else if err := s.c.Migrator.Store(ctx, id); err != nil {
		slog.Warn("a paused sandbox is only on this node for now", "sandbox", id, "error", err)
	} else if stored, err := s.Get(ctx, id); err == nil {
		return stored, nil
	}
	return status, nil
}

// Branch never returns early, since no other node would know that the snapshot is being written.
func (s Service) Branch(ctx context.Context, id string, request sandbox.BranchRequest) (snapshot.Summary, error) {
	request.Background = false
	return s.Service.Branch(ctx, id, request)
}
