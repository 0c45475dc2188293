package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/cluster"
	"github.com/forkd/forkd/core/cluster/placement"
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
			nodes[i] = &cluster.Node{Key: fmt.Sprintf("%08x", i), Platform: platform, CPUs: 64, Running: i % 200, Capacity: new(400)}
			for j := range 64 {
				nodes[i].Cached = append(nodes[i].Cached, fmt.Sprintf("snap-%016x", j*4+i%4))
			}
		}
		demand := placement.Demand{Count: 1000, Snapshot: nodes[0].Cached[7], Platform: &platform, Near: nodes[0].Key, Placed: func(string) int { return 0 }}
		compare(b, [2]string{"spawn", "placement"}, func() float64 {
			var child box
			defer func() { child.kill(b) }()
			return averaged(1, func() { child = owner.one(b) })()
		}, averaged(100, func() { require.NotEmpty(b, placement.Place(nodes, demand)) }))
	})
	b.Run("objects", func(b *testing.B) {
		// sizes returns each kind's bytes, once the records have a last sandbox.
		sizes := func(last box) map[string]float64 {
			f.awaitRoster(b, last)
			time.Sleep(3 * time.Second)
			bytes := map[string]float64{}
			for _, kind := range []string{"leases", "rosters", "reservations", "sandboxes", "snapshots"} {
				group := map[bool]string{true: "coordination.k8s.io", false: "forkd.github.io"}[kind == "leases"]
				var list struct{ Items []json.RawMessage }
				require.NoError(b, f.kube.Call(http.MethodGet, "/apis/"+group+"/v1/namespaces/forkd/"+kind, nil, &list))
				for _, item := range list.Items {
					bytes[kind] += float64(len(item))
				}
			}
			return bytes
		}
		sandbox.store(b)
		user := owner.newTenant(b, "user", api.Quota{})
		before, after := sizes(user.one(b)), sizes(user.spawn(b, 10)[9])
		b.ReportMetric(after["leases"]/2, "lease-bytes")
		b.ReportMetric(after["sandboxes"], "stored-sandbox-bytes")
		b.ReportMetric(after["snapshots"], "tag-bytes")
		b.ReportMetric((after["rosters"]-before["rosters"])/10, "roster-bytes/sandbox")
		b.ReportMetric(after["reservations"]-before["reservations"], "reservation-bytes/node")
		b.ReportMetric(0, "ns/op")
	})
}
