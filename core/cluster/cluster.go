// Package cluster makes a daemon one node of many. Kubernetes says who is there and keeps the shared
// records, an object store keeps the snapshots, and the nodes call each other over TLS.
// This package puts those below it together, runs their loops, and wraps the node's sandbox service.
package cluster

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/cluster/kube"
	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/cluster/migration"
	"github.com/forkd/forkd/core/cluster/mirror"
	"github.com/forkd/forkd/core/cluster/peer"
	"github.com/forkd/forkd/core/cluster/placement"
	"github.com/forkd/forkd/core/cluster/quota"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/sandbox/outbox"
	"github.com/forkd/forkd/core/tenant"
)

const (
	// reportPause times the number of nodes is the pause between a node's reports, so their rate does not grow with the cluster.
	reportPause = 20 * time.Millisecond
	// lostFor is how long a lost node's sandboxes are still reported.
	lostFor = 24 * time.Hour
)

// Node is one of the cluster's.
type Node = membership.Node

// Cluster is one node's part in it. Connect, Wrap and Start it, in that order.
type Cluster struct {
	*membership.Local
	Members  *membership.Members
	Peers    *peer.Endpoint
	Migrator *migration.Migrator
	Quotas   *quota.Quotas
	// Tags is the catalog's directory, and Accounts that of the tenants.
	Tags     *mirror.Tags
	Accounts *mirror.Tenants

	scheduler  *placement.Scheduler
	inventory  *inventory
	relay      relay
	end        context.CancelFunc
	background sync.WaitGroup
}

// Connect gives the data directory the cluster's keys. occupied means that it has sandboxes, tenants or volumes.
func Connect(ctx context.Context, cfg config.Config, occupied bool) (*Cluster, error) {
	members, err := membership.Open(tenant.As(ctx, tenant.Admin), cfg, occupied)
	if err != nil {
		return nil, err
	}
	peers, err := peer.New(members)
	if err != nil {
		return nil, err
	}
	c := &Cluster{Local: members.Local, Members: members, Peers: peers, Migrator: migration.New(members), Quotas: quota.New(members, peers), Tags: mirror.NewTags(members.Local)}
	c.Lifetime, c.end = context.WithCancel(tenant.As(context.Background(), tenant.Admin))
	c.Accounts = mirror.NewTenants(members, peers, c.Tags, c.Quotas, c.Migrator.Records)
	c.scheduler = placement.New(members, peers, c.Quotas, c.Migrator, c.Accounts)
	c.inventory = &inventory{Local: c.Local, members: members, peers: peers, stored: c.Migrator.Records, rosters: kube.NewTable[roster](c.API, kube.Custom("Roster", "rosters"), false)}
	c.relay = relay{members: members, peers: peers, leaving: make(chan struct{})}
	peer.Stream(peers, "select", c.inventory.serveSelect)
	peer.Stream(peers, "renew", c.inventory.serveRenew)
	peer.Stream(peers, "holdings", func(_ context.Context, _ struct{}, send peer.Send) { _ = send(c.holdings(), nil) })
	peer.Stream(peers, "events", c.relay.serve)
	members.Hooks = membership.Hooks{
		OnRenew: c.followCordon, Fence: c.fence,
		OnConnect: func() { c.Migrator.Trigger(); go c.syncMirrors(c.Lifetime) },
		OnLoss:    func(key string) { c.Migrator.Trigger(); go c.announceLoss(key) },
	}
	return c, nil
}

// Wrap registers the cluster's hooks. Call it before the sandboxes are recovered.
func (c *Cluster) Wrap(parts membership.Parts, steps *history.Service, outboxes *outbox.Service) Service {
	c.Parts = parts
	c.Migrator.Register(steps, outboxes)
	c.Sandboxes.Missing = c.inventory.explainMissing
	return Service{c.Sandboxes, c}
}

// Start takes the node's place. One that has been a member starts without the API server too.
func (c *Cluster) Start(ctx context.Context) error {
	ctx = tenant.As(ctx, tenant.Admin)
	if !c.Joined {
		if err := c.Tags.Join(ctx); err != nil {
			return err
		}
	}
	c.Started.Store(true)
	c.Members.Heartbeat(ctx)
	interval := time.Duration(c.Config.Cluster.LeaseSecs) * time.Second / 4
	c.background.Go(func() {
		for ctxutil.Sleep(c.Lifetime, time.Second) == nil && (!c.Connected.Load() || ctxutil.Sleep(c.Lifetime, interval-time.Second) == nil) { // each second while it is disconnected
			c.Members.Heartbeat(c.Lifetime)
		}
	})
	c.repeat(time.Second, nil, func(ctx context.Context) {
		c.report(ctx)
		_ = ctxutil.Sleep(c.Lifetime, time.Duration(len(c.Members.Others()))*reportPause)
	})
	c.repeat(interval, c.Migrator.Pending, c.Migrator.Reconcile)
	c.repeat(interval, nil, func(ctx context.Context) {
		c.syncMirrors(ctx) // which makes up for any mirroring that has failed
		c.Snapshots.Copies.Evict(ctx)
		c.reap(ctx)
	})
	c.background.Go(c.collectRegularly)
	return nil
}

// Leave ends the streams to other nodes, which the daemon would otherwise wait for. Call it once.
func (c *Cluster) Leave() { close(c.relay.leaving) }

// Close tells the others to wait for this node, whose sandboxes run on.
func (c *Cluster) Close() {
	wasStarted := c.Started.Swap(false)
	c.end()
	c.background.Wait()
	if wasStarted && c.Connected.Load() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(c.Lifetime), 5*time.Second)
		defer cancel()
		c.report(ctx)
		if err := c.Members.Renew(ctx, true); err != nil {
			slog.Warn("telling the cluster of this restart", "error", err)
		}
	}
	c.Peers.Transport.CloseIdleConnections()
}

// repeat works in the background while the API server answers: at each interval, and when it is asked to.
func (c *Cluster) repeat(interval time.Duration, asked <-chan struct{}, work func(context.Context)) {
	c.background.Go(func() {
		for ticks := time.Tick(interval); c.Lifetime.Err() == nil; {
			if c.Connected.Load() {
				work(c.Lifetime)
			}
			select {
			case <-ticks:
			case <-asked:
			case <-c.Lifetime.Done():
			}
		}
	})
}

func (c *Cluster) syncMirrors(ctx context.Context) {
	if c.Started.Load() {
		c.Tags.Sync(ctx)
		c.Accounts.Sync(ctx)
	}
}

func (c *Cluster) report(ctx context.Context) {
	membership.Warn(ctx, "listing this node's sandboxes for the cluster", c.inventory.write(ctx))
	for _, t := range c.Tenants.List() {
		if !t.Deleting {
			membership.Warn(ctx, "reporting a tenant's usage to the cluster", c.Quotas.Trim(ctx, t.Name), "tenant", t.Name)
		}
	}
}

// fence fails all the sandboxes that run here, since the cluster has said of them that they have.
func (c *Cluster) fence(ctx context.Context) error {
	running := slices.DeleteFunc(c.Sandboxes.All(), func(s *sandbox.Sandbox) bool { return s.Record().State != sandbox.Running })
	peer.Each(running, func(s *sandbox.Sandbox) error {
		return s.Operate(context.WithoutCancel(ctx), func(_ context.Context, op *sandbox.Operation) error {
			op.Fail("its node was cut off from the cluster for longer than cluster.lease_secs")
			return nil
		})
	})
	c.Quotas.Reset()
	c.inventory.rewrites.Store(5) // other nodes may still be noting kills
	return c.inventory.write(ctx)
}

// reap forgets the nodes that were lost long ago, unless they have somebody's volumes.
func (c *Cluster) reap(ctx context.Context) {
	leases := c.Members.Leases
	for key, n := range leases.All() {
		if n.IsLost() && time.Since(n.LostAt) >= lostFor && !c.Quotas.IsHome(key) && c.IsSelf(c.Members.Elect(key, (*Node).IsSchedulable)) {
			err := leases.Delete(ctx, key, (*Node).IsLost)
			if err == nil && leases.Cached(key) == nil {
				err = c.inventory.rosters.Delete(ctx, key, nil)
			}
			membership.Warn(ctx, "forgetting a lost node", err)
		}
	}
}

// Nodes returns them by name.
func (c *Cluster) Nodes() []*Node {
	return slices.SortedFunc(slices.Values(c.Members.All()), func(a, b *Node) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Key, b.Key)) })
}

// followCordon drains with the node, since `kubectl drain` leaves a DaemonSet's pods alone.
func (c *Cluster) followCordon(ctx context.Context) {
	cordoned, err := c.API.IsCordoned(ctx, c.Name)
	if membership.Warn(ctx, "asking whether this node is cordoned", err); err != nil || c.Cordoned.Swap(cordoned) == cordoned || !cordoned {
		return
	}
	slog.Info("draining, since the node is cordoned")
	c.background.Go(func() {
		_, err := c.Migrator.Evacuate(c.Lifetime)
		membership.Warn(c.Lifetime, "draining", err)
	})
}

// Drain pauses this node's sandboxes and gives them to others. With ifCordoned it does nothing unless Kubernetes has cordoned the node.
func (c *Cluster) Drain(ctx context.Context, ifCordoned bool) (none migration.Drained, _ error) {
	if err := c.RequireAPI("a drain"); err != nil {
		return none, err
	} else if !ifCordoned {
		c.Drained.Store(true)
	} else if cordoned, err := c.API.IsCordoned(ctx, c.Name); err != nil || !cordoned {
		return none, err
	} else {
		c.Cordoned.Store(true)
	}
	return c.Migrator.Evacuate(ctx)
}
