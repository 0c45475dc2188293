package cluster

import (
	"context"
	"errors"
	"net/http"
	"sync"

	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/vm/admission"
)

// share is one node's part of an order, from its start until it is kept or killed.
type share struct {
	cluster  *Cluster
	node     *Node
	ticket   string
	children []sandbox.Status
	room     *int
	err      error
	// call is nil for this node's own share. Another node kills its share when that ends unkept.
	call *call
}

type startRequest struct {
	Ticket string
	Order  order
}

type startReply struct {
	Children []sandbox.Status
	Room     *int
	// These stand for errors that the asker must tell from others of their class.
	Full, Repeated bool
}

func (c *Cluster) startShare(ctx context.Context, order order, portion Portion, again bool) *share {
	order.Spec.Count, order.Again = portion.Count, again
	s := &share{cluster: c, node: portion.Node, ticket: ident.New("share")}
	var started startReply
	if c.IsSelf(s.node) {
		started, s.err = c.fulfil(ctx, order)
	} else if s.call, s.err = c.call(ctx, s.node, "start", startRequest{s.ticket, order}); s.err == nil {
		if started, s.err = next[startReply](s.call); s.err != nil {
			s.call.hangUp()
		}
	}
	if s.children, s.room = started.Children, started.Room; started.Full {
		s.err = marked{s.err, admission.ErrFull}
	} else if started.Repeated {
		s.err = marked{s.err, errRepeated}
	}
	return s
}

// marked gives an error that has crossed the network its cause back.
type marked struct {
	error
	cause error
}

func (m marked) Unwrap() []error { return []error{m.error, m.cause} }

func (c *Cluster) fulfil(ctx context.Context, order order) (startReply, error) {
	if c.isDraining() && len(order.Spec.Volumes) == 0 && order.Beside == "" {
		return startReply{}, errdefs.Unavailable.Errorf("node %s is draining", c.Name())
	}
	if owner := order.Like.Tenant; owner != "" {
		if _, err := c.Tenants.Get(owner); err != nil {
			_, _ = c.answerTenant(ctx, owner) // or it is refused as one that has nothing
		}
	}
	children, err := c.startHere(ctx, order)
	return startReply{children, c.Admission.Capacity().Room, errors.Is(err, admission.ErrFull), errors.Is(err, errRepeated)}, err
}

func idsOf(children []sandbox.Status) (ids []string) {
	for _, child := range children {
		ids = append(ids, child.ID)
	}
	return ids
}

func (s *share) keep(ctx context.Context) (err error) {
	if s.call != nil {
		_, err = askAndWait[none](ctx, s.cluster, s.node, "keep", s.ticket)
	}
	return err
}

// end waits for the kills, so that a spawn that has failed has left nothing.
func (s *share) end(ctx context.Context, succeeded bool) {
	ctx = context.WithoutCancel(ctx)
	switch {
	case s.call == nil && !succeeded:
		warnOf(ctx, "killing the children of a spawn that has failed", s.cluster.killAll(ctx, idsOf(s.children)))
	case s.call != nil && !succeeded:
		_, _ = ask[none](ctx, s.cluster, s.node, "cancel", idsOf(s.children)) // or the hang-up does it
		s.call.hangUp()
	case s.call != nil:
		s.call.lines.More() // reads to the end, which keeps the connection
		s.call.hangUp()
	}
}

// orders are those that this node has a part in.
type orders struct {
	// open has a channel for each ticket, which is closed to keep its share.
	open sync.Map

	mu      sync.Mutex
	waiting map[string]int
}

func (o *orders) queue(owner string, limit int) (leave func(), err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.waiting[owner] >= limit {
		return nil, errdefs.OverQuota.Errorf("%d calls are waiting for room already, which is the limit (limits.queued)", o.waiting[owner])
	} else if o.waiting == nil {
		o.waiting = map[string]int{}
	}
	o.waiting[owner]++
	return func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		if o.waiting[owner]--; o.waiting[owner] == 0 {
			delete(o.waiting, owner)
		}
	}, nil
}

func (c *Cluster) serveStart(w http.ResponseWriter, r *http.Request) {
	var asked startRequest
	var started startReply
	err := hear(r, &asked)
	if err == nil {
		started, err = c.fulfil(r.Context(), asked.Order)
	}
	if err != nil {
		_ = say(w, started, err)
		return
	}
	kept := make(chan struct{})
	c.orders.open.Store(asked.Ticket, kept)
	if say(w, started, nil) == nil {
		select {
		case <-kept:
		case <-r.Context().Done():
		}
	}
	if _, unkept := c.orders.open.LoadAndDelete(asked.Ticket); unkept {
		ctx := context.WithoutCancel(r.Context())
		warnOf(ctx, "killing the children of a spawn that has failed", c.killAll(ctx, idsOf(started.Children)))
	}
}

func (c *Cluster) answerKeep(_ context.Context, ticket string) (none, error) {
	kept, open := c.orders.open.LoadAndDelete(ticket)
	if !open {
		return none{}, errdefs.Unavailable.Errorf("node %s has given up its share of the children", c.Name())
	}
	close(kept.(chan struct{}))
	return none{}, nil
}

func (c *Cluster) answerCancel(ctx context.Context, ids []string) (none, error) {
	return none{}, c.killAll(ctx, ids)
}
