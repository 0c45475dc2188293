package cluster

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"runtime"
	"slices"
	"time"

	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
)

// advertised bounds the snapshots that a Lease names, since every node reads each of its renewals.
const advertised = 64

// Node is what a Lease says.
type Node struct {
	Key      string            `json:"key"`
	Name     string            `json:"name"`
	Address  string            `json:"address"`
	Platform snapshot.Platform `json:"platform"`
	CPUs     int               `json:"cpus"`
	Running  int               `json:"running"`
	// Room is how many more sandboxes it would admit, or nil for any number.
	Room *int `json:"room"`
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

	// fresh means that Room has just come from the node itself.
	fresh bool
}

// Decorate fills in the Lease's own fields.
func (n *Node) Decorate(object map[string]any) {
	object["spec"] = map[string]any{
		"holderIdentity": n.Name, "leaseDurationSeconds": int64(n.LeaseSecs), "renewTime": n.RenewedAt.UTC().Format("2006-01-02T15:04:05.000000Z"),
	}
}

// IsLost is false for nil too.
func (n *Node) IsLost() bool { return n != nil && !n.LostAt.IsZero() }

func (n *Node) isThere() bool { return n != nil && !n.IsLost() }

func (n *Node) takesWork() bool { return n.isThere() && !n.Draining && !n.Restarting }

// self describes this node as it is now.
func (c *Cluster) self() *Node {
	cached := c.Snapshots.Cached()
	cached = cached[:min(len(cached), advertised)]
	slices.Sort(cached)
	return &Node{
		Key: c.member.Key, Name: c.Name(), Address: c.config.Cluster.Address, Platform: c.Snapshots.Platform(),
		CPUs: runtime.NumCPU(), Running: c.Sandboxes.Count(func(string) bool { return true })[sandbox.Running], Room: c.Admission.Capacity().Room, Cached: cached,
		RenewedAt: time.Now().UTC(), LeaseSecs: c.config.Cluster.LeaseSecs, Draining: c.isDraining(), fresh: true,
	}
}

// IsSelf reports whether a node is this one.
func (c *Cluster) IsSelf(n *Node) bool { return n.Key == c.member.Key }

// everyNode returns them in no order.
func (c *Cluster) everyNode() []*Node {
	nodes := c.nodes.All()
	nodes[c.member.Key] = c.self()
	return slices.Collect(maps.Values(nodes))
}

// Nodes returns them by name.
func (c *Cluster) Nodes() []*Node {
	return slices.SortedFunc(slices.Values(c.everyNode()), func(a, b *Node) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Key, b.Key)) })
}

// others returns the other nodes that are not lost.
func (c *Cluster) others() (nodes []*Node) {
	for _, n := range c.nodes.All() {
		if n.isThere() && !c.IsSelf(n) {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// elect returns the node that all choose for a topic while they agree on who is eligible, or nil.
// When a node comes or goes, only its own topics move.
func (c *Cluster) elect(topic string, eligible func(*Node) bool) (best *Node) {
	var highest uint64
	for _, n := range c.nodes.All() {
		sum := sha256.Sum256([]byte(n.Key + topic))
		if score := binary.BigEndian.Uint64(sum[:]); score >= highest && eligible(n) {
			best, highest = n, score
		}
	}
	return best
}
