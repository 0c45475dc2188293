package placement

import (
	"context"
	"errors"
	"fmt"

	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/cluster/peer"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/idempotency"
	"github.com/forkd/forkd/core/vm/admission"
)

// ErrRepeated is wrapped by the error for an order whose call has sandboxes on a node already.
var ErrRepeated = errors.New("this call was carried out before")

// launch is one node's share of an order, from its start until it is committed or killed.
type launch struct {
	startReply
	node   *membership.Node
	ticket string
	err    error
	// call is nil for this node's own share. Another node kills its share when that ends before a commit.
	call *peer.Call
}

type startRequest struct {
	Ticket string
	Order  Order
}

type startReply struct {
	Children []sandbox.Status
	Capacity *int `json:"Room"`
	// These stand for errors that the asker must tell from others of their class.
	Full, Repeated bool
}

func (s *Scheduler) launch(ctx context.Context, order Order, share Share, again bool) *launch {
	order.Spec.Count, order.Again = share.Count, again
	l := &launch{node: share.Node, ticket: ident.New("share")}
	if s.IsSelf(l.node) {
		l.startReply, l.err = s.start(ctx, order)
	} else if l.call, l.err = s.peers.Open(ctx, l.node, "start", startRequest{l.ticket, order}, &l.startReply); l.Full {
		l.err = fmt.Errorf("%w%.0w", l.err, admission.ErrFull) // the cause is lost on the network, and its text is not
	} else if l.Repeated {
		l.err = fmt.Errorf("%w%.0w", l.err, ErrRepeated)
	}
	return l
}

func (s *Scheduler) commit(ctx context.Context, l *launch) error {
	if l.call == nil {
		return nil
	}
	call, err := s.peers.Open(ctx, l.node, "keep", l.ticket, nil)
	if err == nil {
		call.Finish()
	}
	return err
}

// finish waits for the kills, so that a spawn that has failed has left nothing.
func (s *Scheduler) finish(ctx context.Context, l *launch, succeeded bool) {
	switch {
	case l.call == nil && !succeeded:
		s.abort(ctx, l.Children)
	case l.call != nil && !succeeded:
		_ = s.peers.Ask(context.WithoutCancel(ctx), l.node, "cancel", idsOf(l.Children), nil) // or the hang-up does it
		l.call.HangUp()
	case l.call != nil:
		l.call.Finish()
	}
}

func (s *Scheduler) abort(ctx context.Context, children []sandbox.Status) {
	ctx = tenant.As(context.WithoutCancel(ctx), tenant.Admin)
	membership.Warn(ctx, "killing the children of a spawn that has failed", s.Sandboxes.KillAll(ctx, idsOf(children)))
}

func idsOf(children []sandbox.Status) (ids []string) {
	for _, child := range children {
		ids = append(ids, child.ID)
	}
	return ids
}

// start carries out a share on this node.
func (s *Scheduler) start(ctx context.Context, order Order) (startReply, error) {
	if s.IsDraining() && len(order.Spec.Volumes) == 0 && order.Beside == "" {
		return startReply{}, errdefs.Unavailable.Errorf("node %s is draining", s.Name)
	}
	if owner := order.Like.Tenant; owner != tenant.Admin {
		if _, err := s.Tenants.Get(owner); err != nil {
			_ = s.tenants.Refresh(ctx, owner) // or it is refused as one that has nothing
		}
	}
	children, err := s.spawn(idempotency.With(tenant.As(ctx, order.Caller), order.Call), order)
	return startReply{children, s.Admission.Capacity().Vacancies, errors.Is(err, admission.ErrFull), errors.Is(err, ErrRepeated)}, err
}

// spawn never queues, since other nodes' shares may be waiting for it.
func (s *Scheduler) spawn(ctx context.Context, o Order) (_ []sandbox.Status, err error) {
	var manifest *snapshot.Manifest
	if !o.Again && s.Sandboxes.StartedBy(ctx) != nil {
		return nil, errdefs.Conflict.Errorf("%w", ErrRepeated)
	} else if err = s.Sandboxes.Check(o.Spec); err != nil {
		return nil, err
	} else if o.Snapshot.Root.Size > 0 {
		manifest, err = s.Snapshots.Copies.Import(ctx, o.Snapshot)
	} else {
		manifest, err = s.Snapshots.Acquire(ctx, o.Model.SnapshotTag)
	}
	if err != nil {
		return nil, err
	}
	defer s.Snapshots.Release(ctx, manifest.Ref())
	o.Spec.AtOnce, o.Model.Tenant, o.Model.Limits, o.Model.Wait = true, o.Like.Tenant, o.Like.Limits, o.Like.Wait
	return s.Sandboxes.SpawnFrom(ctx, manifest, o.Model, o.Spec)
}

func (s *Scheduler) serveStart(ctx context.Context, request startRequest, send peer.Send) {
	started, err := s.start(ctx, request.Order)
	if err != nil {
		_ = send(started, err)
		return
	}
	committed := make(chan struct{})
	s.uncommitted.Store(request.Ticket, committed)
	if send(started, nil) == nil {
		select {
		case <-committed:
		case <-ctx.Done():
		}
	}
	if _, abandoned := s.uncommitted.LoadAndDelete(request.Ticket); abandoned {
		s.abort(ctx, started.Children)
	}
}

func (s *Scheduler) serveCommit(_ context.Context, ticket string) error {
	committed, open := s.uncommitted.LoadAndDelete(ticket)
	if !open {
		return errdefs.Unavailable.Errorf("node %s has given up its share of the children", s.Name)
	}
	close(committed.(chan struct{}))
	return nil
}
