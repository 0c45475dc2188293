package cluster

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
)

// drainPasses is how often a drain looks again, for children that were forked meanwhile.
const drainPasses = 5

type draining struct {
	// drained lasts until the daemon restarts, and cordoned for as long as Kubernetes says.
	drained, cordoned atomic.Bool
	// evacuating is held through a drain.
	evacuating sync.Mutex
}

func (d *draining) isDraining() bool { return d.drained.Load() || d.cordoned.Load() }

// Drained says what became of a node's sandboxes.
type Drained struct {
	Moved []string
	// Stayed are those that have failed, or need a volume or belong to a workspace. They are paused.
	Stayed []string
}

// followCordon drains with the node, since `kubectl drain` leaves a DaemonSet's pods alone.
func (c *Cluster) followCordon(ctx context.Context) {
	cordoned, err := c.api.IsCordoned(ctx, c.Name())
	if warnOf(ctx, "asking whether this node is cordoned", err); err != nil || c.cordoned.Swap(cordoned) == cordoned || !cordoned {
		return
	}
	slog.Info("draining, since the node is cordoned")
	c.background.Go(func() {
		_, err := c.evacuate(c.lifetime)
		warnOf(c.lifetime, "draining", err)
	})
}

// Drain pauses this node's sandboxes and hands them to others. With ifCordoned it does nothing unless Kubernetes has cordoned the node.
func (c *Cluster) Drain(ctx context.Context, ifCordoned bool) (Drained, error) {
	if err := c.requireTouch("a drain"); err != nil {
		return Drained{}, err
	} else if !ifCordoned {
		c.drained.Store(true)
	} else if cordoned, err := c.api.IsCordoned(ctx, c.Name()); err != nil || !cordoned {
		return Drained{}, err
	} else {
		c.cordoned.Store(true)
	}
	return c.evacuate(ctx)
}

func (c *Cluster) evacuate(ctx context.Context) (drained Drained, err error) {
	c.evacuating.Lock()
	defer c.evacuating.Unlock()
	ctx = tenant.As(ctx, tenant.Admin)
	c.beat(ctx)
	var mu sync.Mutex
	note := func(list *[]string, id string) {
		mu.Lock()
		defer mu.Unlock()
		*list = append(*list, id)
	}
	for pass := 0; err == nil && pass < drainPasses && c.isDraining(); pass++ {
		var group errgroup.Group
		group.SetLimit(transfersAtOnce)
		for _, members := range c.familiesBut(drained.Stayed) {
			group.Go(func() error {
				for _, own := range members {
					if moved, err := c.evacuateOne(ctx, own); err == nil && moved {
						note(&drained.Moved, own.ID)
					} else if err == nil {
						note(&drained.Stayed, own.ID)
					} else if !errors.Is(err, errdefs.NotFound) && !errors.Is(err, ErrMoved) {
						return err
					}
				}
				return nil
			})
		}
		err = group.Wait()
	}
	return drained, err
}

// familiesBut puts the youngest first, so that a parent finds its children where it wakes.
func (c *Cluster) familiesBut(left []string) map[string][]sandbox.Record {
	all, families := c.Sandboxes.Select(sandbox.Query{}), map[string][]sandbox.Record{}
	slices.SortFunc(all, func(a, b sandbox.Status) int { return b.CreatedAt.Compare(a.CreatedAt) })
	for _, own := range all {
		if !slices.Contains(left, own.ID) {
			families[family(own.Record)] = append(families[family(own.Record)], own.Record)
		}
	}
	return families
}

func (c *Cluster) evacuateOne(ctx context.Context, own sandbox.Record) (moved bool, err error) {
	if own.State == sandbox.Failed {
		return false, nil
	} else if isPinned(own) {
		_, err := c.Sandboxes.Pause(ctx, own.ID)
		return false, err
	}
	heir := c.heirOf(own, c.Snapshots.Platform(), c.member.Key)
	if heir == nil {
		// Stored all the same, so that a node that comes later can take it over.
		if _, err = c.Sandboxes.Pause(ctx, own.ID); err == nil {
			err = c.store(ctx, own.ID)
		}
		return false, err
	}
	return true, c.migrate(ctx, own.ID, heir)
}
