// Package placement spreads the children of a spawn or a fork over the nodes, and starts all or none.
package placement

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/cluster/migration"
	"github.com/forkd/forkd/core/cluster/mirror"
	"github.com/forkd/forkd/core/cluster/peer"
	"github.com/forkd/forkd/core/cluster/quota"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant/idempotency"
	"github.com/forkd/forkd/core/vm/admission"
)

// rounds is how often the children that nodes have refused are offered to others.
const rounds = 4

// Order is a spawn or a fork that any node can carry out, in whole or in part. Nodes of different releases exchange it as JSON.
type Order struct {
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

// Scheduler places this node's orders, and starts its shares of any node's.
type Scheduler struct {
	*membership.Local
	members  *membership.Members
	peers    *peer.Endpoint
	quotas   *quota.Quotas
	migrator *migration.Migrator
	tenants  *mirror.Tenants
	// uncommitted has a channel for each ticket of another node, which is closed to commit its share.
	uncommitted sync.Map

	mu sync.Mutex
	// placed counts the children that were sent to a node since it wrote a Lease, by the cached value of that.
	placed map[*membership.Node]int
}

// New also serves the other nodes' orders.
func New(members *membership.Members, peers *peer.Endpoint, quotas *quota.Quotas, migrator *migration.Migrator, tenants *mirror.Tenants) *Scheduler {
	s := &Scheduler{Local: members.Local, members: members, peers: peers, quotas: quotas, migrator: migrator, tenants: tenants, placed: map[*membership.Node]int{}}
	peer.Stream(peers, "start", s.serveStart)
	peer.Handle(peers, "keep", s.serveCommit)
	peer.Handle(peers, "cancel", func(ctx context.Context, ids []string) error { return s.Sandboxes.KillAll(ctx, ids) })
	return s
}

// Spread has nodes start their shares of an order. Each kills its share again unless it is told that all have succeeded.
func (s *Scheduler) Spread(ctx context.Context, order Order) (children []sandbox.Status, err error) {
	child, use := order.Spec.Sized(order.Like), admission.Use{}
	for range order.Spec.Count {
		use = use.Plus(child.Use())
	}
	lastChance := time.Now().Add(child.Wait)
	err = s.quotas.Retry(ctx, child.Tenant, child.Wait, func() error {
		if err := s.quotas.Check(ctx, child.Tenant, use); err != nil {
			return err
		}
		// A share that is started only to be killed again would take the capacity that others wait for.
		if order.Spec.Count > 1 && time.Now().Before(lastChance) && s.capacity() < order.Spec.Count {
			return errdefs.Unavailable.Errorf("%w", admission.ErrFull)
		}
		children, err = s.attempt(ctx, order)
		return err
	})
	return children, err
}

func (s *Scheduler) capacity() (free int) {
	for _, n := range s.members.All() {
		if n.IsSchedulable() {
			free += *cmp.Or(n.Capacity, &s.Config.Limits.Children)
		}
	}
	return free
}

// eligible returns the nodes that an order may go to.
func (s *Scheduler) eligible(ctx context.Context, order Order) (_ []*membership.Node, err error) {
	var only *membership.Node
	switch {
	case len(order.Spec.Volumes) > 0:
		only, err = s.quotas.Home(ctx, order.Like.Tenant, true)
	case order.Beside != "":
		only, err = s.migrator.Locate(ctx, order.Beside, false)
	default:
		return s.members.All(), nil
	}
	bound := *cmp.Or(only, s.Self())
	bound.Draining = false
	return []*membership.Node{&bound}, err
}

func (s *Scheduler) place(nodes []*membership.Node, order Order, count, placedHere int) []Share {
	demand := Demand{Count: count, Snapshot: order.Snapshot.ID, Near: s.Key, Fill: order.Model.ForkedFrom != ""}
	if !order.Spec.Cold && order.Beside == "" {
		demand.Platform = &order.Platform
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	leaseOf := s.members.Leases.Cached
	maps.DeleteFunc(s.placed, func(lease *membership.Node, _ int) bool { return lease == nil || lease != leaseOf(lease.Key) })
	demand.Placed = func(key string) int {
		if key == s.Key {
			return placedHere
		}
		return s.placed[leaseOf(key)]
	}
	shares := Place(nodes, demand)
	if len(shares) == 0 && order.Remakeable { // no node is left that can restore it as it is
		demand.Platform = nil
		shares = Place(nodes, demand)
	}
	for _, share := range shares {
		s.placed[leaseOf(share.Node.Key)] += share.Count
	}
	return shares
}

func (s *Scheduler) attempt(ctx context.Context, order Order) (children []sandbox.Status, err error) {
	nodes, err := s.eligible(ctx, order)
	if err != nil {
		return nil, err
	}
	var started []*launch
	var placedHere int
	defer func() {
		peer.Each(started, func(l *launch) error { s.finish(ctx, l, err == nil); return nil })
	}()
	refusal := errdefs.Unavailable.Errorf("no node can take them: those with the snapshot's VMM and CPU (%s, %s) are draining, restarting or lost, or there are none", order.Platform.StateFormat, order.Platform.CPU)
	for round := 0; len(children) < order.Spec.Count; round++ {
		shares := s.place(nodes, order, order.Spec.Count-len(children), placedHere)
		if len(shares) == 0 || round == rounds {
			return nil, refusal
		}
		// A failure that no other node can make up for stops the other shares.
		starting, stop := context.WithCancelCause(ctx)
		defer stop(nil)
		for _, l := range peer.Each(shares, func(share Share) *launch {
			l := s.launch(starting, order, share, slices.ContainsFunc(started, func(l *launch) bool { return l.node.Key == share.Node.Key }))
			if l.err != nil && errdefs.ClassOf(l.err) != errdefs.Unavailable {
				stop(l.err)
			}
			return l
		}) {
			if l.err == nil {
				started, children = append(started, l), append(children, l.Children...)
			} else {
				refusal, nodes = l.err, s.correct(nodes, l)
			}
			if s.IsSelf(l.node) {
				placedHere = len(l.Children)
			}
		}
		if err := context.Cause(starting); err != nil {
			return nil, err
		}
	}
	if err := cmp.Or(peer.Each(started, func(l *launch) error { return s.commit(ctx, l) })...); err != nil {
		return nil, err
	}
	return children, nil
}

// correct replaces what a Lease has said with what its node has answered. One that has failed for another cause than capacity is left out.
func (s *Scheduler) correct(nodes []*membership.Node, failed *launch) []*membership.Node {
	i := slices.Index(nodes, failed.node)
	if failed.Capacity == nil || *failed.Capacity == 0 || !failed.Full {
		return slices.Delete(nodes, i, i+1)
	}
	corrected := *failed.node
	corrected.Capacity, corrected.Fresh, nodes[i] = failed.Capacity, true, &corrected
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.placed, s.members.Leases.Cached(corrected.Key))
	return nodes
}
