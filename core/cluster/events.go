package cluster

import (
	"context"
	"sync"
	"time"

	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/cluster/peer"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/event"
)

// relay brings the other nodes' events to this one's bus, for as long as anybody listens.
type relay struct {
	members *membership.Members
	peers   *peer.Endpoint
	// leaving is closed when the daemon begins to stop.
	leaving chan struct{}

	mu        sync.Mutex
	listeners int
	stop      func()
	// ready is closed once each node has been tried.
	ready chan struct{}
}

// relayed is one line of the stream. The first is empty.
type relayed struct {
	Change event.Change
	Record sandbox.Record
}

// Listen returns once the bus has the events of the whole cluster. Call done when they are no longer wanted.
func (c *Cluster) Listen() (done func()) {
	r := &c.relay
	r.mu.Lock()
	if r.listeners++; r.listeners == 1 {
		ctx, stop := context.WithCancel(c.Lifetime)
		r.stop, r.ready = stop, make(chan struct{})
		go r.followAll(ctx, r.ready)
	}
	ready := r.ready
	r.mu.Unlock()
	select {
	case <-ready:
	case <-time.After(peer.AskTimeout):
	}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.listeners--; r.listeners == 0 {
			r.stop()
		}
	}
}

func (r *relay) followAll(ctx context.Context, ready chan struct{}) {
	var following sync.Map
	for tried := sync.OnceFunc(func() { close(ready) }); ctx.Err() == nil; time.Sleep(time.Second) {
		var connecting sync.WaitGroup
		for _, n := range r.members.Others() {
			if _, already := following.LoadOrStore(n.Key, nil); !already {
				connecting.Add(1)
				go func() {
					defer following.Delete(n.Key)
					r.follow(ctx, n, connecting.Done)
				}()
			}
		}
		go func() { connecting.Wait(); tried() }()
	}
}

func (r *relay) follow(ctx context.Context, n *Node, connected func()) {
	stream, err := r.peers.Open(ctx, n, "events", struct{}{}, nil)
	if connected(); err != nil {
		return
	}
	defer stream.HangUp()
	for line := (relayed{}); stream.Next(&line) == nil; line = (relayed{}) {
		r.members.Events.Publish(line.Change, line.Record)
	}
}

func (r *relay) serve(ctx context.Context, _ struct{}, send peer.Send) {
	events, cancel := r.members.Events.Subscribe(tenant.Admin)
	defer cancel()
	for err := send(relayed{}, nil); err == nil; {
		select {
		case change, open := <-events:
			if !open {
				return
			} else if record, ok := change.Subject.(sandbox.Record); ok && record.Node == r.members.Name {
				err = send(relayed{change.Change, record}, nil)
			}
		case <-ctx.Done():
			return
		case <-r.leaving:
			return
		}
	}
}

// announceLoss tells this node's listeners of the sandboxes that have failed with another.
func (c *Cluster) announceLoss(key string) {
	c.relay.mu.Lock()
	wanted := c.relay.listeners > 0 && key != c.Key
	c.relay.mu.Unlock()
	if !wanted {
		return
	}
	for _, record := range c.inventory.lastKnown(c.Lifetime, key) {
		if record.State == sandbox.Failed {
			c.Events.Publish(event.Changed, record)
		}
	}
}
