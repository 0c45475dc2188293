package cluster

import (
	"cmp"
	"context"
	"net/http"
	"sync"
	"time"

	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/event"
)

// relay brings the other nodes' events to this one's bus, for as long as anybody listens.
type relay struct {
	mu        sync.Mutex
	listeners int
	stop      func()
	// ready is closed once each node has been tried.
	ready chan struct{}
}

type relayed struct {
	Change event.Change
	Record sandbox.Record
}

// Listen returns once the bus has the events of the whole cluster. Call done when they are no longer wanted.
func (c *Cluster) Listen() (done func()) {
	r := &c.relay
	r.mu.Lock()
	if r.listeners++; r.listeners == 1 {
		var ctx context.Context
		ctx, r.stop = context.WithCancel(c.lifetime)
		r.ready = make(chan struct{})
		go c.relayAll(ctx, r.ready)
	}
	ready := r.ready
	r.mu.Unlock()
	select {
	case <-ready:
	case <-time.After(askTimeout):
	}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.listeners--; r.listeners == 0 {
			r.stop()
		}
	}
}

func (c *Cluster) relayAll(ctx context.Context, ready chan struct{}) {
	var following sync.Map
	for tried := sync.OnceFunc(func() { close(ready) }); ctx.Err() == nil; time.Sleep(time.Second) {
		var connecting sync.WaitGroup
		for _, n := range c.others() {
			if _, already := following.LoadOrStore(n.Key, nil); !already {
				connecting.Add(1)
				go func() {
					defer following.Delete(n.Key)
					c.relayFrom(ctx, n, connecting.Done)
				}()
			}
		}
		go func() { connecting.Wait(); tried() }()
	}
}

func (c *Cluster) relayFrom(ctx context.Context, n *Node, connected func()) {
	stream, err := c.call(ctx, n, "events", none{})
	if connected(); err != nil {
		return
	}
	defer stream.hangUp()
	for {
		change, err := next[relayed](stream)
		if err != nil {
			return
		} else if change.Change != "" {
			c.Events.Publish(change.Change, change.Record)
		}
	}
}

func (c *Cluster) serveEvents(w http.ResponseWriter, r *http.Request) {
	events, cancel := c.Events.Subscribe(tenant.Admin)
	defer cancel()
	for err := cmp.Or(hear(r, &none{}), say(w, relayed{}, nil)); err == nil; {
		select {
		case change, open := <-events:
			if !open {
				return
			} else if record, ok := change.Subject.(sandbox.Record); ok && record.Node == c.Name() {
				err = say(w, relayed{change.Change, record}, nil)
			}
		case <-r.Context().Done():
			return
		case <-c.leaving:
			return
		}
	}
}

// announceLoss tells this node's listeners of the sandboxes that have failed with another.
func (c *Cluster) announceLoss(ctx context.Context, key string) {
	c.relay.mu.Lock()
	wanted := c.relay.listeners > 0 && key != c.member.Key
	c.relay.mu.Unlock()
	if !wanted {
		return
	}
	for _, record := range c.lastKnown(ctx, key) {
		if record.State == sandbox.Failed {
			c.Events.Publish(event.Changed, record)
		}
	}
}
