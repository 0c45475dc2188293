package placement

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/snapshot"
)

func emptyNodes(count, cpus int) (nodes []*membership.Node) {
	for i := range count {
		nodes = append(nodes, &membership.Node{Key: fmt.Sprint(i), CPUs: cpus})
	}
	return nodes
}

func placed(nodes []*membership.Node, demand Demand) map[string]int {
	demand.Snapshot, demand.Placed = "wanted", func(string) int { return 0 }
	counts := map[string]int{}
	for _, share := range Place(nodes, demand) {
		counts[share.Node.Key] = share.Count
	}
	return counts
}

func TestASmallSpawnGoesWhereItsSnapshotIsAndALargeOneSpreads(t *testing.T) {
	for _, cpus := range []int{1, 2, 8, 192} {
		nodes := emptyNodes(3, cpus)
		nodes[2].Cached = []string{"another", "wanted"}
		assert.Equal(t, map[string]int{"2": 1}, placed(nodes, Demand{Count: 1, Near: "0"}), cpus)
		assert.Len(t, placed(nodes, Demand{Count: 30, Near: "0"}), 3, cpus)
	}
}

func TestFewNodesFetchForOneSpawn(t *testing.T) {
	assert.LessOrEqual(t, len(placed(emptyNodes(1000, 64), Demand{Count: 100})), 13)
}

func TestABusyHolderGivesWay(t *testing.T) {
	nodes := emptyNodes(2, 8)
	nodes[0].Cached, nodes[0].Running = []string{"wanted"}, 40
	assert.Equal(t, map[string]int{"1": 1}, placed(nodes, Demand{Count: 1, Near: "0"}))
}

func TestAForkFillsItsOwnNodeFirst(t *testing.T) {
	nodes := emptyNodes(2, 8)
	nodes[0].Running, nodes[0].Capacity = 500, new(3)
	assert.Equal(t, map[string]int{"0": 3, "1": 2}, placed(nodes, Demand{Count: 5, Near: "0", Fill: true}))
	nodes[0].Fresh, nodes[1].Capacity = true, new(0)
	assert.Equal(t, map[string]int{"0": 3, "1": 2}, placed(nodes, Demand{Count: 5, Near: "0", Fill: true}), "a Lease may be out of date")
}

func TestOnlyNodesThatCanRunThemGetChildren(t *testing.T) {
	nodes, platform := emptyNodes(6, 2), snapshot.Platform{Name: "firecracker", CPU: "one model"}
	for _, n := range nodes {
		n.Platform = platform
	}
	nodes[0].Draining, nodes[1].Restarting, nodes[2].LostAt, nodes[3].Platform.CPU, nodes[4].Capacity = true, true, time.Now(), "another", new(0)
	require.Equal(t, map[string]int{"5": 50}, placed(nodes, Demand{Count: 50, Platform: &platform}))
	require.Empty(t, placed(nodes[:4], Demand{Count: 1, Platform: &platform}))
}
