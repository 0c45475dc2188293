package membership

import (
	"context"
	"log/slog"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/base/ident"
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

const (
	// advertised bounds the snapshots that a Lease names, since every node reads each of its renewals.
	advertised          = 64
	idPrefix, keyDigits = "sb-", 8
	// RefreshTimeout is how long a call waits for the API server when the cache would do.
	RefreshTimeout = 2 * time.Second
)

// Node is what a Lease says.
type Node struct {
	Key      string            `json:"key"`
	Name     string            `json:"name"`
	Address  string            `json:"address"`
	Platform snapshot.Platform `json:"platform"`
	CPUs     int               `json:"cpus"`
	Running  int               `json:"running"`
	// Capacity is how many more sandboxes it would admit, or nil for any number.
	Capacity *int `json:"room"`
	// Cached has the ids of snapshots, sorted.
	Cached []string `json:"cached,omitempty"`

	// RenewedAt is by the node's own clock. The others only look at whether it changes.
	RenewedAt time.Time `json:"renewed_at"`
	LeaseSecs int       `json:"lease_secs"`
	Draining  bool      `json:"draining,omitempty"`
	// Restarting means that its daemon has stopped in good order.
	Restarting bool `json:"restarting,omitempty"`
	// LostAt is set by another node, once the Lease has run out.
	LostAt time.Time `json:"lost_at,omitzero"`

	// Fresh means that Capacity has just come from the node itself.
	Fresh bool `json:"-"`
}

// Decorate fills in the Lease's own fields.
func (n *Node) Decorate(object map[string]any) {
	object["spec"] = map[string]any{
		"holderIdentity": n.Name, "leaseDurationSeconds": int64(n.LeaseSecs), "renewTime": n.RenewedAt.UTC().Format("2006-01-02T15:04:05.000000Z"),
	}
}

// IsLost is false for nil.
func (n *Node) IsLost() bool { return n != nil && !n.LostAt.IsZero() }

// IsLive is false for nil too.
func (n *Node) IsLive() bool { return n != nil && !n.IsLost() }

// IsSchedulable reports whether it takes new sandboxes.
func (n *Node) IsSchedulable() bool { return n.IsLive() && !n.Draining && !n.Restarting }

// Parts are the daemon's own, which the cluster works on.
type Parts struct {
	Admission *admission.Controller
	Tenants   *tenant.Registry
	Snapshots *snapshot.Catalog
	Events    *event.Bus
	Sandboxes *sandbox.Manager
}

// Local is this node, as every package of the cluster needs it.
type Local struct {
	// Parts are set before the sandboxes are recovered.
	Parts
	Identity
	Name   string
	Config config.Config
	API    *kube.Client
	// Lifetime is for background work, and has the administrator as its caller.
	Lifetime context.Context
	// Started is set once the node may act on the cached records, and Connected while the API server answers and those follow it.
	Started, Connected atomic.Bool
	// Drained lasts until the daemon restarts, and Cordoned for as long as Kubernetes says.
	Drained, Cordoned atomic.Bool

	access objstore.Access
}

// Self describes this node as it is now.
func (l *Local) Self() *Node {
	cached := l.Snapshots.Copies.Cached()
	cached = cached[:min(len(cached), advertised)]
	slices.Sort(cached)
	return &Node{
		Key: l.Key, Name: l.Name, Address: l.Config.Cluster.Address, Platform: l.Snapshots.Platform(),
		CPUs: runtime.NumCPU(), Running: l.Sandboxes.Count(func(string) bool { return true })[sandbox.Running], Capacity: l.Admission.VacanciesByPreempting(), Cached: cached,
		RenewedAt: time.Now().UTC(), LeaseSecs: l.Config.Cluster.LeaseSecs, Draining: l.IsDraining(), Fresh: true,
	}
}

// IsSelf is false for nil.
func (l *Local) IsSelf(n *Node) bool { return n != nil && n.Key == l.Key }

// IsDraining reports whether this node is giving up its sandboxes.
func (l *Local) IsDraining() bool { return l.Drained.Load() || l.Cordoned.Load() }

// RequireAPI spares a caller the wait for a server that is known to be away.
func (l *Local) RequireAPI(what string) error {
	if l.Connected.Load() {
		return nil
	}
	return errdefs.Unavailable.Errorf("%s needs the Kubernetes API server, which node %s cannot reach", what, l.Name)
}

// NewID returns a sandbox's id that begins with this node's key.
func (l *Local) NewID() string { return idPrefix + l.Key + ident.New("")[1:] }

// KeyIn returns the key of the node that has made a sandbox's id.
func KeyIn(id string) string {
	digits := strings.TrimPrefix(id, idPrefix)
	return digits[:min(len(digits), keyDigits)]
}

// StoreOf returns where the cluster's store has the snapshot or the sandbox with an id.
func (l *Local) StoreOf(id string) snapshot.Transfer {
	separator := "/"
	if strings.HasPrefix(l.Config.Cluster.Store, "oci://") {
		separator = ":"
	}
	return snapshot.Transfer{URL: l.Config.Cluster.Store + separator + id, Access: l.access}
}

var clusterName = regexp.MustCompile(`^(snap|sb)-[0-9a-f]{16,}$`)

// IsClusterName reports whether a name in a store is one that StoreOf gives.
func IsClusterName(name string) bool { return clusterName.MatchString(name) }

// OpenStore opens what StoreOf names.
func (l *Local) OpenStore(id string) (*objstore.Store, error) {
	return objstore.Open(l.StoreOf(id).URL, l.access)
}

// Warn logs the failure of background work, unless that was cancelled.
func Warn(ctx context.Context, what string, err error, about ...any) {
	if err != nil && ctx.Err() == nil {
		slog.Warn(what, append(about, "error", err)...)
	}
}
