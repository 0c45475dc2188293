// Package cluster makes a daemon one node of many. Kubernetes says who is there and keeps the shared
// records, an object store keeps the snapshots, and the nodes call each other over TLS.
//
// A sandbox belongs to one node: the one that its id names, unless it has a record that says otherwise.
// It changes nodes only while it is paused and stored, and only by compare-and-swap of that record.
package cluster

import (
	"context"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/sandbox/outbox"

	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/cluster/kube"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/event"
	"github.com/forkd/forkd/core/vm/admission"
)

// Parts are this node's own.
type Parts struct {
	Admission *admission.Controller
	Tenants   *tenant.Registry
	Snapshots *snapshot.Catalog
	Events    *event.Bus
	// Sandboxes is given to Wrap.
	Sandboxes *sandbox.Manager
}

// Cluster is one node's part in it. Connect, Attach, Wrap and Start it, in that order.
type Cluster struct {
	Parts
	history  *history.Service
	outboxes *outbox.Service
	config   config.Config
	member   member
	access   objstore.Access
	peers    *peers

	api          *kube.Client
	secrets      *kube.Table[keys]
	nodes        *kube.Table[Node]
	rosters      *kube.Table[roster]
	listings     *kube.Table[snapshot.Listing]
	tenants      *kube.Table[tenant.Tenant]
	reservations *kube.Table[reservation]
	kept         *kube.Table[kept]

	lifetime   context.Context
	end        context.CancelFunc
	background sync.WaitGroup
	// inTouch is set while the API server answers, and the copies of its records follow it.
	inTouch atomic.Bool
	// started is set once the mirrors may act on those copies.
	started atomic.Bool
	// These take turns: the mirroring of a tag and of a tenant, a tenant's admissions, and the receipt of a sandbox.
	tagTurns, tenantTurns, quotaTurns, receiptTurns keyed.Locks
	// keeping asks for a look at the stored sandboxes.
	keeping chan struct{}
	// leaving is closed when the daemon begins to stop.
	leaving chan struct{}

	liveness
	draining
	bookkeeping
	orders orders
	relay  relay
}

// Connect gives the data directory the cluster's keys. occupied means that it has sandboxes, tenants or volumes.
func Connect(ctx context.Context, cfg config.Config, occupied bool) (_ *Cluster, err error) {
	if cfg.Cluster.Node == "" {
		name, _ := os.Hostname()
		cfg.Cluster.Node = strings.ToLower(name)
	}
	c := &Cluster{config: cfg, keeping: make(chan struct{}, 1), leaving: make(chan struct{})}
	if c.access, err = objstore.FindAccess(cfg.Cluster.Store, cfg.S3); err != nil {
		return nil, err
	} else if _, err := c.openStore("check"); err != nil {
		return nil, errdefs.Invalid.Errorf("cluster.store: %w", err)
	} else if c.api, err = kube.Connect(cfg.Cluster.Kubeconfig, cfg.Cluster.Namespace); err != nil {
		return nil, err
	}
	c.secrets, c.nodes = kube.NewTable[keys](c.api, kube.Secret), kube.NewTable[Node](c.api, kube.Lease)
	c.rosters = kube.NewTable[roster](c.api, kube.Custom("Roster", "rosters"))
	c.listings = kube.NewTable[snapshot.Listing](c.api, kube.Custom("Snapshot", "snapshots"))
	c.tenants = kube.NewTable[tenant.Tenant](c.api, kube.Custom("Tenant", "tenants"))
	c.reservations = kube.NewTable[reservation](c.api, kube.Custom("Reservation", "reservations"))
	c.kept = kube.NewTable[kept](c.api, kube.Custom("Sandbox", "sandboxes"))
	c.nodes.OnChange, c.kept.OnChange = c.noteNode, c.noteKept
	c.listings.OnChange = func(key string) { c.whenStarted(func(ctx context.Context) { c.mirrorTag(ctx, key) }) }
	c.tenants.OnChange = func(name string) { c.whenStarted(func(ctx context.Context) { c.tryMirrorTenant(ctx, name) }) }
	if err := c.enter(ctx, occupied); err != nil {
		return nil, err
	} else if c.peers, err = newPeers(c.member.Keys); err != nil {
		return nil, err
	}
	c.lifetime, c.end = context.WithCancel(context.Background())
	return c, nil
}

// Attach comes before the sandboxes are recovered.
func (c *Cluster) Attach(parts Parts) { c.Parts = parts }

// Start takes the node's place. One that has been a member starts without the API server too.
func (c *Cluster) Start(ctx context.Context) error {
	if !c.member.Joined {
		if err := c.join(ctx); err != nil {
			return err
		}
	}
	c.started.Store(true)
	c.beat(ctx)
	c.background.Go(c.keepBeating)
	c.background.Go(c.followOwn)
	c.background.Go(func() { c.repeat(time.Second, nil, c.keepBooksInTurn) })
	c.background.Go(func() { c.repeat(c.beatInterval(), c.keeping, c.keepStored) })
	c.background.Go(func() { c.repeat(c.beatInterval(), nil, c.tidy) })
	return nil
}

// Leave ends the streams to other nodes, which the daemon would otherwise wait for. Call it once.
func (c *Cluster) Leave() { close(c.leaving) }

// Close tells the others to wait for this node, whose sandboxes run on.
func (c *Cluster) Close() {
	wasStarted := c.started.Swap(false)
	c.end()
	c.background.Wait()
	if wasStarted && c.inTouch.Load() {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		c.keepBooks(ctx)
		if err := c.renew(ctx, true); err != nil {
			slog.Warn("telling the cluster of this restart", "error", err)
		}
	}
	c.peers.transport.CloseIdleConnections()
}

// repeat works while the API server answers: at each interval, and when it is asked to.
func (c *Cluster) repeat(interval time.Duration, asked <-chan struct{}, work func(context.Context)) {
	for ticks := time.Tick(interval); ; {
		if c.inTouch.Load() {
			work(c.lifetime)
		}
		select {
		case <-ticks:
		case <-asked:
		case <-c.lifetime.Done():
			return
		}
	}
}

func (c *Cluster) whenStarted(work func(context.Context)) {
	if c.started.Load() {
		go work(c.lifetime)
	}
}

// tidy makes up for any mirroring that has failed.
func (c *Cluster) tidy(ctx context.Context) {
	c.mirrorAll(ctx)
	c.Snapshots.Evict(ctx)
	c.reap(ctx)
}

// requireTouch spares a caller the wait for a server that is known to be away.
func (c *Cluster) requireTouch(what string) error {
	if c.inTouch.Load() {
		return nil
	}
	return errdefs.Unavailable.Errorf("%s needs the Kubernetes API server, which node %s cannot reach", what, c.Name())
}

// Name is this node's.
func (c *Cluster) Name() string { return c.config.Cluster.Node }

const idPrefix, keyDigits = "sb-", 8

// NewID returns a sandbox's id that begins with this node's key.
func (c *Cluster) NewID() string { return idPrefix + c.member.Key + ident.New("")[1:] }

// ownerOf returns the key of a sandbox's node.
func ownerOf(id string, record *kept) string {
	if record != nil {
		return record.Node
	}
	digits, _ := strings.CutPrefix(id, idPrefix)
	return digits[:min(len(digits), keyDigits)]
}

func (c *Cluster) urlOf(name string) string {
	if strings.HasPrefix(c.config.Cluster.Store, "oci://") {
		return c.config.Cluster.Store + ":" + name
	}
	return c.config.Cluster.Store + "/" + name
}

func (c *Cluster) openStore(name string) (*objstore.Store, error) {
	return objstore.Open(c.urlOf(name), c.access)
}

func warnOf(ctx context.Context, what string, err error, about ...any) {
	if err != nil && ctx.Err() == nil {
		slog.Warn(what, append(about, "error", err)...)
	}
}
