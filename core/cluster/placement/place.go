package placement

import (
	"container/heap"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/snapshot"
)

// What a child costs on a node is that node's sandboxes for each CPU, and these.
const (
	// fetchCost is for the first child alone, so a node that must fetch the snapshot gets several or none.
	fetchCost  = 2.0
	remoteCost = 0.5
	// The children of one call start and work at the same time, so each counts as if its node had at most busyCPUs.
	busyCPUs = 4
)

// Demand is what is to be placed.
type Demand struct {
	Count    int
	Snapshot string
	// Platform is nil if any node will do.
	Platform *snapshot.Platform
	// Near is the key of the node that places. With Fill, that gets all that it has capacity for.
	Near string
	Fill bool
	// Placed is how many children a node was sent that its Lease does not count yet.
	Placed func(key string) int
}

// Share is one node's part.
type Share struct {
	Node  *membership.Node
	Count int
}

type candidate struct {
	Share
	capacity   int
	cost, step float64
	// once is the part of cost that only the first child pays.
	once float64
}

type candidates []*candidate

func (b candidates) Len() int           { return len(b) }
func (b candidates) Less(i, j int) bool { return b[i].cost < b[j].cost }
func (b candidates) Swap(i, j int)      { b[i], b[j] = b[j], b[i] }
func (b *candidates) Push(any)          {}
func (b *candidates) Pop() any          { return nil }

const fullCost = 1e6

// costWhenFull puts a node behind all that have capacity. A Lease may be out of date, so its node is asked before one that is surely full.
func costWhenFull(n *membership.Node) float64 {
	if n.Fresh {
		return 10 * fullCost
	}
	return fullCost
}

// Place gives each child to the node where it costs least. It returns nothing if no node could run them.
func Place(nodes []*membership.Node, demand Demand) (shares []Share) {
	all, queue := make([]candidate, 0, len(nodes)), make(candidates, 0, len(nodes))
	for _, n := range nodes {
		if n.IsSchedulable() && (demand.Platform == nil || n.Platform.Restores(*demand.Platform)) {
			all = append(all, demand.score(n))
			queue = append(queue, &all[len(all)-1])
		}
	}
	if len(queue) == 0 {
		return nil
	}
	heap.Init(&queue)
	for range demand.Count {
		best := queue[0]
		if best.Count, best.cost, best.once = best.Count+1, best.cost+best.step-best.once, 0; best.Count == best.capacity {
			best.cost += costWhenFull(best.Node)
		}
		heap.Fix(&queue, 0)
	}
	for _, each := range all {
		if each.Count > 0 {
			shares = append(shares, each.Share)
		}
	}
	return shares
}

func (d Demand) score(n *membership.Node) candidate {
	placed := d.Placed(n.Key)
	cpus := float64(max(n.CPUs, 1))
	b := candidate{Share: Share{Node: n}, capacity: math.MaxInt, step: 1 / min(cpus, busyCPUs)}
	// The last term keeps nodes that place at the same time from all choosing the same of several equals.
	b.cost = (float64(n.Running+placed) + rand.Float64()/2) / cpus
	if _, holds := slices.BinarySearch(n.Cached, d.Snapshot); !holds {
		b.cost, b.once = b.cost+fetchCost, fetchCost
	}
	if n.Key != d.Near {
		b.cost += remoteCost
	} else if d.Fill {
		b.cost -= fullCost / 2
	}
	if n.Capacity != nil {
		if b.capacity = *n.Capacity - placed; b.capacity <= 0 {
			b.cost += costWhenFull(n)
		}
	}
	return b
}
