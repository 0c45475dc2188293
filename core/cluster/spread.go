package cluster

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/vm/admission"
)

// placements is how often the children that nodes have refused are offered to others.
const placements = 4

// Spread has nodes start their shares of an order. Each kills its share again unless it is told that all have succeeded.
func (c *Cluster) Spread(ctx context.Context, order order) (children []sandbox.Status, err error) {
	lastChance := time.Now().Add(order.wait())
	err = c.persist(ctx, order.Like.Tenant, order.wait(), func() error {
		if err := c.checkQuota(ctx, order); err != nil {
			return err
		}
		// A share that is started only to be killed again would take the room that others wait for.
		if order.Spec.Count > 1 && time.Now().Before(lastChance) && c.freeRoom() < order.Spec.Count {
			return errdefs.Unavailable.Errorf("%w", admission.ErrFull)
		}
		children, err = c.spread(ctx, order)
		return err
	})
	if errors.Is(err, errRepeated) {
		query := sandbox.Query{Call: order.Call, Measured: true}
		return append(c.Sandboxes.Select(query), c.Others(ctx, query)...), nil
	}
	return children, err
}

// checkQuota refuses early, and in the terms of the whole order. What makes it hold is each node's Admit.
func (c *Cluster) checkQuota(ctx context.Context, order order) error {
	owner := order.Like.Tenant
	check := func() error {
		return c.Admission.CheckQuota(owner, c.Elsewhere(owner).Use.Plus(c.Admission.Standing(owner).Use), order.use())
	}
	if check() != nil && c.askToTrim(ctx, owner) && c.inTouch.Load() {
		_, _ = c.reservations.Get(ctx, owner) // or the copy will do
	}
	return check()
}

func (c *Cluster) freeRoom() (room int) {
	for _, n := range c.everyNode() {
		if n.takesWork() {
			room += *cmp.Or(n.Room, &c.config.Limits.Children)
		}
	}
	return room
}

// candidates returns the nodes that an order may go to.
func (c *Cluster) candidates(ctx context.Context, order order) ([]*Node, error) {
	var only *Node
	var err error
	switch {
	case len(order.Spec.Volumes) > 0:
		only, err = c.Home(ctx, order.Like.Tenant, true)
	case order.Beside != "":
		only, err = c.Locate(ctx, order.Beside, false)
	default:
		return c.everyNode(), nil
	}
	bound := *cmp.Or(only, c.self())
	bound.Draining = false
	return []*Node{&bound}, err
}

func (c *Cluster) place(nodes []*Node, order order, count, placedHere int) []Portion {
	demand := Demand{Count: count, Snapshot: order.Snapshot.ID, Near: c.member.Key, Fill: order.Model.ForkedFrom != ""}
	if !order.Spec.Cold && order.Beside == "" {
		demand.Platform = &order.Platform
	}
	c.sightings.Lock()
	defer c.sightings.Unlock()
	demand.Placed = func(key string) int {
		if key == c.member.Key {
			return placedHere
		} else if last := c.seen[key]; last != nil {
			return last.placed
		}
		return 0
	}
	portions := Place(nodes, demand)
	if len(portions) == 0 && order.Remakeable { // no node is left that can restore it as it is
		demand.Platform = nil
		portions = Place(nodes, demand)
	}
	for _, portion := range portions {
		if last := c.seen[portion.Node.Key]; last != nil {
			last.placed += portion.Count
		}
	}
	return portions
}

func (c *Cluster) spread(ctx context.Context, order order) (children []sandbox.Status, err error) {
	nodes, err := c.candidates(ctx, order)
	if err != nil {
		return nil, err
	}
	var started []*share
	var placedHere int
	defer func() {
		each(started, func(s *share) none { s.end(ctx, err == nil); return none{} })
	}()
	refusal := errdefs.Unavailable.Errorf("no node can take them: those with the snapshot's VMM and CPU (%s, %s) are draining, restarting or lost, or there are none", order.Platform.StateFormat, order.Platform.CPU)
	for round := 0; len(children) < order.Spec.Count; round++ {
		portions := c.place(nodes, order, order.Spec.Count-len(children), placedHere)
		if len(portions) == 0 || round == placements {
			return nil, refusal
		}
		// A failure that no other node can make up for stops the other shares.
		starting, stop := context.WithCancelCause(ctx)
		defer stop(nil)
		for _, s := range each(portions, func(portion Portion) *share {
			s := c.startShare(starting, order, portion, slices.ContainsFunc(started, func(s *share) bool { return s.node.Key == portion.Node.Key }))
			if s.err != nil && errdefs.ClassOf(s.err) != errdefs.Unavailable {
				stop(s.err)
			}
			return s
		}) {
			if s.err == nil {
				started, children = append(started, s), append(children, s.children...)
			} else {
				refusal = s.err
			}
			if nodes = s.correct(nodes); c.IsSelf(s.node) {
				placedHere = len(s.children)
			}
		}
		if err := context.Cause(starting); err != nil {
			return nil, err
		}
	}
	for _, err := range each(started, func(s *share) error { return s.keep(ctx) }) {
		if err != nil {
			return nil, err
		}
	}
	return children, nil
}

// correct replaces what a Lease has said with what its node has answered. One that has failed for another cause than room is left out.
func (s *share) correct(nodes []*Node) []*Node {
	if s.err == nil { // its count of placed children says the same
		return nodes
	}
	i := slices.IndexFunc(nodes, func(n *Node) bool { return n.Key == s.node.Key })
	if s.room == nil || *s.room == 0 || !errors.Is(s.err, admission.ErrFull) {
		return slices.Delete(nodes, i, i+1)
	}
	corrected := *s.node
	corrected.Room, corrected.fresh, nodes[i] = s.room, true, &corrected
	s.cluster.forgetPlaced(s.node)
	return nodes
}

func (c *Cluster) forgetPlaced(n *Node) {
	c.sightings.Lock()
	defer c.sightings.Unlock()
	if last := c.seen[n.Key]; last != nil {
		last.placed = 0
	}
}
