// Package membership knows which node this is, and which others there are. Each node renews a Lease.
package membership

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/cluster/kube"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot/objstore"
)

// restartSecs is how long the others wait for a daemon that has stopped in good order.
const restartSecs = 300

// Hooks tell the rest of the cluster what the Leases show. Set them all before the first Heartbeat.
type Hooks struct {
	// OnConnect follows the first renewal after a start or an outage, and OnRenew each later one.
	OnConnect func()
	OnRenew   func(context.Context)
	// OnLoss must not wait for anything.
	OnLoss func(key string)
	// Fence makes true whatever the others have said of this node while it had no Lease.
	Fence func(context.Context) error
}

// Members follows the Leases as client-go's leader election does: by this node's own clock.
type Members struct {
	*Local
	Hooks
	Leases  *kube.Table[Node]
	secrets *kube.Table[Keys]

	// heartbeat is held through one. It guards the next three fields.
	heartbeat   sync.Mutex
	connectedAt time.Time
	stopWatches func()
	lastFailure errdefs.Class

	mu       sync.Mutex
	observed map[string]*observation
}

type observation struct {
	// renewedAt is the Lease's, and at is when this node saw that.
	renewedAt, at time.Time
	// live ends when the node is lost.
	live context.Context
	lose context.CancelCauseFunc
}

// Open gives the data directory the cluster's keys. occupied means that it has sandboxes, tenants or volumes.
func Open(ctx context.Context, cfg config.Config, occupied bool) (_ *Members, err error) {
	m := &Members{Local: &Local{Name: cfg.Cluster.Node, Config: cfg}, observed: map[string]*observation{}}
	if m.Name == "" {
		name, _ := os.Hostname()
		m.Name = strings.ToLower(name)
	}
	if m.access, err = objstore.FindAccess(cfg.Cluster.Store, cfg.S3); err != nil {
		return nil, err
	} else if _, err := m.OpenStore("check"); err != nil {
		return nil, errdefs.Invalid.Errorf("cluster.store: %w", err)
	} else if m.API, err = kube.Connect(cfg.Cluster.Kubeconfig, cfg.Cluster.Namespace); err != nil {
		return nil, err
	}
	m.secrets, m.Leases = kube.NewTable[Keys](m.API, kube.Secret, false), kube.NewTable[Node](m.API, kube.Lease, true)
	m.Leases.OnChange = m.observe
	return m, m.loadIdentity(ctx, occupied)
}

// All returns the nodes in no order, and this one as it is now.
func (m *Members) All() []*Node {
	nodes := m.Leases.All()
	nodes[m.Key] = m.Self()
	return slices.Collect(maps.Values(nodes))
}

// Others returns the other nodes that are not lost.
func (m *Members) Others() []*Node {
	return slices.DeleteFunc(slices.Collect(maps.Values(m.Leases.All())), func(n *Node) bool { return n.IsLost() || m.IsSelf(n) })
}

// Elect returns the node that all choose for a topic while they agree on who is eligible, or nil.
// It is rendezvous hashing: when a node comes or goes, only its own topics move.
func (m *Members) Elect(topic string, eligible func(*Node) bool) (best *Node) {
	var highest uint64
	for _, n := range m.Leases.All() {
		sum := sha256.Sum256([]byte(n.Key + topic))
		if score := binary.BigEndian.Uint64(sum[:]); score >= highest && eligible(n) {
			best, highest = n, score
		}
	}
	return best
}

// Coordinator returns the node that serves all calls on a topic, or nil for this one.
func (m *Members) Coordinator(topic string) *Node {
	if n := m.Elect(topic, (*Node).IsSchedulable); !m.IsSelf(n) {
		return n
	}
	return nil
}

// Heartbeat renews this node's Lease, and looks at the others'.
func (m *Members) Heartbeat(ctx context.Context) {
	m.heartbeat.Lock()
	defer m.heartbeat.Unlock()
	var err error
	wasConnected := m.Connected.Load()
	if !wasConnected {
		err = m.resync(ctx)
	}
	if err == nil {
		err = m.Renew(ctx, false)
	}
	switch {
	case err == nil && wasConnected:
		m.markLost(ctx)
		m.OnRenew(ctx)
	case err == nil:
		slog.Info("connected to the cluster", "node", m.Name, "nodes", len(m.Others())+1)
		m.connectedAt, m.lastFailure, m.stopWatches = time.Now(), "", m.API.Watch(m.Lifetime)
		m.Connected.Store(true)
		m.OnConnect()
	case m.Lifetime.Err() == nil:
		if m.Connected.Swap(false) {
			m.stopWatches()
		}
		if class := errdefs.ClassOf(err); class != m.lastFailure {
			m.lastFailure = class
			slog.Warn("disconnected from the cluster: running sandboxes carry on", "error", err)
		}
	}
}

var errWasLost = errors.New("this node was reported as lost")

// Renew writes this node's Lease. With restarting, the others wait longer for the next.
func (m *Members) Renew(ctx context.Context, restarting bool) error {
	for fenced := false; ; fenced = true {
		_, err := m.Leases.Change(ctx, m.Key, func(current *Node) (*Node, error) {
			if !current.IsLive() && !fenced {
				return nil, errWasLost
			} else if current.IsLive() && current.Name != m.Name && !current.Restarting {
				return nil, errdefs.Conflict.Errorf("node %s has a copy of this data directory's %s", current.Name, identityFile)
			}
			next := m.Self()
			if next.Restarting = restarting; restarting {
				next.LeaseSecs = max(next.LeaseSecs, restartSecs)
			}
			return next, nil
		})
		if !errors.Is(err, errWasLost) {
			return err
		} else if err := m.Fence(ctx); err != nil {
			return err
		}
	}
}

func (m *Members) observe(key string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch n, last := m.Leases.Cached(key), m.observed[key]; {
	case !n.IsLive() && last != nil:
		last.lose(errdefs.Unavailable.Errorf("the sandbox's node was lost"))
		delete(m.observed, key)
		m.OnLoss(key)
	case n.IsLive() && last == nil:
		live, lose := context.WithCancelCause(m.Lifetime)
		m.observed[key] = &observation{n.RenewedAt, time.Now(), live, lose}
	case n.IsLive() && !last.renewedAt.Equal(n.RenewedAt):
		last.renewedAt, last.at = n.RenewedAt, time.Now()
	}
}

// WhileLive returns a context that also ends when a node is lost.
func (m *Members) WhileLive(parent context.Context, n *Node) (context.Context, func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if last := m.observed[n.Key]; last != nil {
		return ctxutil.Either(parent, last.live)
	}
	return context.WithCancel(parent)
}

// isOverdue counts only the time in which this node could have seen a renewal. It needs heartbeat.
func (m *Members) isOverdue(n *Node) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	last, lease := m.observed[n.Key], time.Duration(n.LeaseSecs)*time.Second
	return last != nil && !m.IsSelf(n) && time.Since(last.at) > lease && time.Since(m.connectedAt) > lease
}

// markLost marks the Leases that have run out. A renewal that comes first wins the swap.
func (m *Members) markLost(ctx context.Context) {
	for _, silent := range m.Others() {
		if !m.isOverdue(silent) || !m.IsSelf(m.Elect(silent.Key, func(n *Node) bool { return n.IsLive() && !n.Restarting && !m.isOverdue(n) })) {
			continue
		}
		_, err := m.Leases.Update(ctx, silent.Key, func(n *Node) bool {
			if n.IsLost() || !n.RenewedAt.Equal(silent.RenewedAt) {
				return false
			}
			slog.Warn("a node is lost", "node", n.Name)
			n.LostAt = time.Now().UTC()
			return true
		})
		Warn(ctx, "marking a node as lost", err)
	}
}
