package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/cluster"
	"github.com/forkd/forkd/core/snapshot"
)

// averaged times a call in milliseconds.
func averaged(count int, call func()) func() float64 {
	return func() float64 {
		began := time.Now()
		for range count {
			call()
		}
		return time.Since(began).Seconds() * 1000 / float64(count)
	}
}

func BenchmarkCluster(b *testing.B) {
	f := newFleet(b, 2)
	owner, other, ctx := f.nodes[0], f.nodes[1], within(b)
	sandbox := owner.hosting(b, 1)[0]
	calls := map[string]func(*node) error{
		"get":  func(n *node) error { _, err := n.Sandbox(ctx, sandbox.ID); return err },
		"ping": func(n *node) error { _, err := n.Ping(ctx, sandbox.ID); return err },
		// It asks nothing of the guest or of /proc, so it is the cheapest round trip there is.
		"ports": func(n *node) error { _, err := n.Ports(ctx, sandbox.ID); return err },
	}
	for name, call := range calls {
		b.Run(name, func(b *testing.B) {
			compare(b, [2]string{"local", "forwarded"},
				averaged(200, func() { require.NoError(b, call(owner)) }), averaged(200, func() { require.NoError(b, call(other)) }))
		})
	}
	b.Run("placement", func(b *testing.B) {
		nodes, platform := make([]*cluster.Node, 1000), snapshot.Platform{Name: "firecracker", CPU: "a model"}
		for i := range nodes {
			nodes[i] = &cluster.Node{Key: fmt.Sprintf("%08x", i), Platform: platform, CPUs: 64, Running: i % 200, Room: new(400)}
			for j := range 64 {
				nodes[i].Cached = append(nodes[i].Cached, fmt.Sprintf("snap-%016x", j*4+i%4))
			}
		}
		demand := cluster.Demand{Count: 1000, Snapshot: nodes[0].Cached[7], Platform: &platform, Near: nodes[0].Key, Placed: func(string) int { return 0 }}
		compare(b, [2]string{"spawn", "placement"}, func() float64 {
			var child box
			defer func() { child.kill(b) }()
			return averaged(1, func() { child = owner.one(b) })()
		}, averaged(100, func() { require.NotEmpty(b, cluster.Place(nodes, demand)) }))
	})
	b.Run("objects", func(b *testing.B) {
		f.awaitRoster(b, sandbox)
		sandbox.store(b)
		for name, group := range map[string]string{"leases": "coordination.k8s.io", "rosters": "forkd.github.io", "sandboxes": "forkd.github.io", "snapshots": "forkd.github.io"} {
			var list struct{ Items []map[string]any }
			require.NoError(b, f.kube.Call(http.MethodGet, "/apis/"+group+"/v1/namespaces/forkd/"+name, nil, &list))
			largest := 0
			for _, item := range list.Items {
				encoded, _ := json.Marshal(item)
				largest = max(largest, len(encoded))
			}
			b.ReportMetric(float64(largest), name+"-bytes")
		}
		b.ReportMetric(0, "ns/op")
	})
}
