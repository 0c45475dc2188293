package cluster

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/forkd/forkd/core/errdefs"
)

const (
	// restartSecs is how long the others wait for a daemon that has stopped in good order.
	restartSecs = 300
	// lostFor is how long a lost node's sandboxes are still reported.
	lostFor    = 24 * time.Hour
	lostReason = "its node was cut off from the cluster for longer than cluster.lease_secs"
)

// liveness follows the Leases as client-go's leader election does: by this node's own clock.
type liveness struct {
	// beating is held through a beat. It guards the next three fields.
	beating      sync.Mutex
	inTouchSince time.Time
	stopWatches  func()
	complaint    string

	sightings sync.Mutex
	seen      map[string]*sighting
}

type sighting struct {
	// renewedAt is the Lease's, and at is when this node saw that.
	renewedAt, at time.Time
	// placed counts the children that this node has sent there since.
	placed int
	// there ends when the node is lost.
	there context.Context
	lose  context.CancelCauseFunc
}

func (c *Cluster) beatInterval() time.Duration {
	return time.Duration(c.config.Cluster.LeaseSecs) * time.Second / 4
}

func (c *Cluster) keepBeating() {
	for {
		interval := c.beatInterval()
		if !c.inTouch.Load() {
			interval = time.Second
		}
		select {
		case <-time.After(interval):
			c.beat(c.lifetime)
		case <-c.lifetime.Done():
			return
		}
	}
}

// beat renews this node's Lease, and looks at the others'.
func (c *Cluster) beat(ctx context.Context) {
	c.beating.Lock()
	defer c.beating.Unlock()
	var err error
	wasInTouch := c.inTouch.Load()
	if !wasInTouch {
		err = c.catchUp(ctx)
	}
	if err == nil {
		err = c.renew(ctx, false)
	}
	if err != nil && c.lifetime.Err() == nil {
		c.loseTouch(err)
	} else if err == nil && !wasInTouch {
		c.gainTouch()
	} else if err == nil {
		c.judge(ctx)
		c.followCordon(ctx)
	}
}

func (c *Cluster) catchUp(ctx context.Context) error {
	if err := c.confirmCluster(ctx); err != nil {
		return err
	}
	for _, table := range c.followed() {
		table.Forget()
		if err := table.Reload(ctx); err != nil {
			return err
		}
	}
	return nil
}

type followed interface {
	Forget()
	Reload(context.Context) error
	Follow(context.Context)
}

func (c *Cluster) followed() []followed {
	return []followed{c.nodes, c.kept, c.reservations, c.tenants, c.listings}
}

func (c *Cluster) gainTouch() {
	slog.Info("in touch with the cluster", "node", c.Name(), "nodes", len(c.others())+1)
	watching, cancel := context.WithCancel(c.lifetime)
	var watches sync.WaitGroup
	for _, table := range c.followed() {
		watches.Go(func() { table.Follow(watching) })
	}
	c.inTouchSince, c.complaint, c.stopWatches = time.Now(), "", func() { cancel(); watches.Wait() }
	c.inTouch.Store(true)
	c.askKeeper()
	c.whenStarted(c.mirrorAll)
}

func (c *Cluster) loseTouch(cause error) {
	if c.inTouch.Swap(false) {
		c.stopWatches()
	}
	if class := string(errdefs.ClassOf(cause)); class != c.complaint {
		c.complaint = class
		slog.Warn("out of touch with the cluster: running sandboxes carry on", "error", cause)
	}
}

var errWasLost = errors.New("this node was reported as lost")

// renew first makes true whatever the others have said of this node meanwhile.
func (c *Cluster) renew(ctx context.Context, restarting bool) error {
	for forfeited := false; ; forfeited = true {
		_, err := c.nodes.Change(ctx, c.member.Key, func(current *Node) (*Node, error) {
			if (current == nil || current.IsLost()) && !forfeited {
				return nil, errWasLost
			} else if current.isThere() && current.Name != c.Name() && !current.Restarting {
				return nil, errdefs.Conflict.Errorf("node %s has a copy of this data directory's %s", current.Name, memberFile)
			}
			next := c.self()
			if next.Restarting = restarting; restarting {
				next.LeaseSecs = max(next.LeaseSecs, restartSecs)
			}
			return next, nil
		})
		if !errors.Is(err, errWasLost) {
			return err
		}
		c.fence(lostReason)
		c.forgetBooks()
		if err := c.writeRoster(ctx); err != nil {
			return err
		}
	}
}

func (c *Cluster) noteNode(key string) {
	c.sightings.Lock()
	defer c.sightings.Unlock()
	n, last := c.nodes.Cached(key), c.seen[key]
	switch {
	case !n.isThere() && last != nil:
		last.lose(errdefs.Unavailable.Errorf("the sandbox's node was lost"))
		delete(c.seen, key)
		c.askKeeper()
		c.whenStarted(func(ctx context.Context) { c.announceLoss(ctx, key) })
	case n.isThere() && last == nil:
		if last = (&sighting{}); c.seen == nil {
			c.seen = map[string]*sighting{}
		}
		last.there, last.lose = context.WithCancelCause(context.Background())
		c.seen[key] = last
		fallthrough
	case n.isThere() && !last.renewedAt.Equal(n.RenewedAt):
		last.renewedAt, last.at, last.placed = n.RenewedAt, time.Now(), 0
	}
}

// WhileThere returns a context that also ends when a node is lost.
func (c *Cluster) WhileThere(parent context.Context, n *Node) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(parent)
	c.sightings.Lock()
	defer c.sightings.Unlock()
	stop := func() bool { return true }
	if last := c.seen[n.Key]; last != nil {
		stop = context.AfterFunc(last.there, func() { cancel(context.Cause(last.there)) })
	}
	return ctx, func() { stop(); cancel(nil) }
}

// isOverdue counts only the time in which this node could have seen a renewal. It needs beating.
func (c *Cluster) isOverdue(n *Node) bool {
	c.sightings.Lock()
	defer c.sightings.Unlock()
	last, lease := c.seen[n.Key], time.Duration(n.LeaseSecs)*time.Second
	return last != nil && !c.IsSelf(n) && time.Since(last.at) > lease && time.Since(c.inTouchSince) > lease
}

// judge marks the Leases that have run out. A renewal that comes first wins the swap.
func (c *Cluster) judge(ctx context.Context) {
	for _, silent := range c.others() {
		if !c.isOverdue(silent) {
			continue
		} else if judge := c.elect(silent.Key, func(n *Node) bool { return n.isThere() && !n.Restarting && !c.isOverdue(n) }); judge == nil || !c.IsSelf(judge) {
			continue
		}
		_, err := c.nodes.Change(ctx, silent.Key, func(current *Node) (*Node, error) {
			if !current.isThere() || !current.RenewedAt.Equal(silent.RenewedAt) {
				return current, nil
			}
			slog.Warn("a node is lost", "node", current.Name)
			lost := *current
			lost.LostAt = time.Now().UTC()
			return &lost, nil
		})
		warnOf(ctx, "marking a node as lost", err)
	}
}

// reap forgets the nodes that were lost long ago, unless they have somebody's volumes.
func (c *Cluster) reap(ctx context.Context) {
	for key, lost := range c.nodes.All() {
		if !lost.IsLost() || time.Since(lost.LostAt) < lostFor || c.isHome(key) {
			continue
		} else if reaper := c.elect(key, (*Node).takesWork); reaper == nil || !c.IsSelf(reaper) {
			continue
		}
		left, err := c.nodes.Change(ctx, key, func(current *Node) (*Node, error) {
			if current.IsLost() {
				return nil, nil
			}
			return current, nil
		})
		if err == nil && left == nil {
			_, err = c.rosters.Change(ctx, key, func(*roster) (*roster, error) { return nil, nil })
		}
		warnOf(ctx, "forgetting a lost node", err)
	}
}
