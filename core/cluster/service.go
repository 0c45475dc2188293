package cluster

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/sandbox/outbox"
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

// Wrap registers the cluster's hooks. Call it before the sandboxes are recovered.
func (c *Cluster) Wrap(local *sandbox.Manager, steps *history.Service, outboxes *outbox.Service) Service {
	c.Sandboxes, c.history, c.outboxes = local, steps, outboxes
	local.Register(sandbox.Hooks{Claim: c.claim, Fetch: c.fetch, Missing: c.explainMissing})
	return Service{local, c}
}

// repeated returns the children that this very call has started already, if this node has any of them.
func (s Service) repeated(ctx context.Context, request sandbox.Request) []sandbox.Status {
	statuses := s.c.Sandboxes.StartedBy(ctx)
	if len(statuses) > 0 && len(statuses) < request.Count {
		statuses = append(statuses, s.c.Others(ctx, sandbox.Query{Call: idempotency.Of(ctx), Measured: true})...)
	}
	return statuses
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
	order := newOrder(ctx, request, sandbox.Defaults(tenant.Caller(ctx), tag, request))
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
	return s.c.Spread(ctx, order)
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
	like, vacancies := parent.Record(), s.c.Admission.Capacity().Room
	if vacancies == nil || *vacancies >= request.Count || request.Tentative || like.Tentative || len(like.Volumes)+len(request.Volumes) > 0 {
		return s.Service.Fork(ctx, id, request)
	} else if err := s.c.Sandboxes.Check(request); err != nil {
		return nil, err
	}
	source, err := parent.ForkSource(ctx, request)
	if err != nil {
		return nil, err
	}
	defer source.Release()
	order := newOrder(ctx, request, withoutMergeBases(source.Defaults))
	order.Like, order.Platform = like, source.Snapshot.Hypervisor
	if order.Snapshot, err = s.c.Snapshots.Export(ctx, source.Snapshot.ID); err != nil {
		return nil, err
	}
	return s.c.Spread(ctx, order)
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
		return s.c.tombstone(ctx, id)
	}
	return err
}

// List asks every node. A sandbox that is on its way between two is listed once.
func (s Service) List(ctx context.Context, query sandbox.Query) []sandbox.Status {
	query.Caller = tenant.Caller(ctx)
	statuses := append(s.c.Sandboxes.Select(query), s.c.Others(ctx, query)...)
	slices.SortStableFunc(statuses, sandbox.OldestFirst)
	return slices.CompactFunc(statuses, func(a, b sandbox.Status) bool { return a.ID == b.ID })
}

// Renew passes on the renewals for other nodes' sandboxes.
func (s Service) Renew(ctx context.Context, ids []string) []string {
	return s.c.Renew(ctx, s.Service.Renew(ctx, ids))
}

// Pause also stores the sandbox. If that fails, the pause has still succeeded, and storing is tried again later.
func (s Service) Pause(ctx context.Context, id string) (sandbox.Status, error) {
	status, err := s.Service.Pause(ctx, id)
	if err != nil || status.Ownership == sandbox.Stored {
		return status, err
	} else if err := s.c.store(ctx, id); err != nil {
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

// orphanError is the answer to all but a question and a kill, for a sandbox whose node was lost.
type orphanError struct {
	error
	record sandbox.Record
}

func (e orphanError) Unwrap() error { return e.error }

func (c *Cluster) explainMissing(ctx context.Context, id, beside string) error {
	if record := c.orphaned(ctx, id); record != nil && !c.Sandboxes.Has(id) && record.VisibleTo(tenant.Caller(ctx)) {
		if record.State == sandbox.Failed {
			return orphanError{errdefs.Conflict.Errorf("sandbox %s has failed: %s", id, record.Reason), *record}
		}
		return orphanError{errdefs.Unavailable.Errorf("sandbox %s cannot be woken: %s", id, record.Reason), *record}
	} else if beside != "" {
		return errdefs.NotFound.Errorf("sandbox %.80s not found on node %s, which has %s: both must be on one node", id, c.Name(), beside)
	}
	return nil
}

// fence fails all the sandboxes that run here, since the cluster has said of them that they have.
func (c *Cluster) fence(reason string) {
	var group sync.WaitGroup
	for _, s := range c.Sandboxes.All() {
		if s.Record().State == sandbox.Running {
			group.Go(func() {
				_ = s.Operate(s.Life(), func(_ context.Context, op *sandbox.Operation) error { op.Fail(reason); return nil })
			})
		}
	}
	group.Wait()
}
