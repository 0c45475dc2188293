package e2e

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

func TestCluster(t *testing.T) {
	testenv.RequireHypervisor(t, "qemu")
	testenv.WithoutRaceDetector(t) // for the push of the first snapshot
	lease := []string{shortLease}
	if !testenv.All() {
		lease = nil
	}
	f := newFleet(t, 3, lease...)
	f.run(t, "any node takes any call", anyNodeTakesAnyCall)
	f.run(t, "tags", tagsAreShared)
	f.run(t, "writes", spawnsCostNoWrites)
	f.run(t, "quotas", quotasHoldAcrossNodes)
	f.run(t, "volumes", volumesDrawTheirSandboxes)
	f.run(t, "restart", restartKeepsSandboxes)
	f.run(t, "access", accessIsNarrow)
	f.run(t, "a node is lost", aNodeIsLost)
	f.run(t, "nodes are drained", nodesAreDrained) // last, since one stays drained
}

// TestClusterOfTwo has its cases share a fleet, which takes longer to start than most of them take to run.
func TestClusterOfTwo(t *testing.T) {
	testenv.RequireHypervisor(t, "qemu")
	testenv.Slow(t)
	f := newFleet(t, 1, shortLease)
	f.add(t, true)
	f.run(t, "a node is cut off", aNodeIsCutOff)
	f.run(t, "the API server is down", theAPIServerIsDown)
	f.run(t, "the store is down", theStoreIsDown)

	f.restart(t, nil, []string{"FORKD_LIMITS_CACHE_BYTES=0"})
	f.run(t, "builds", buildsReachEveryNode)
	f.run(t, "the cache", copiesAreDropped)
	f.run(t, "repeats", repeatsMeet)
	f.run(t, "workspaces", workspacesHaveOneNode)
	f.run(t, "a move", aMoveKeepsAll)
	f.restart(t, nil, nil) // the move has left a node drained
	f.run(t, "garbage", theStoreHoldsWhatIsAlive)

	roomForTwo := []string{"FORKD_LIMITS_CHILD_RESERVE_BYTES=400MiB", "FORKD_LIMITS_MEMORY_BYTES=1190MiB"}
	f.restart(t, roomForTwo, roomForTwo)
	f.run(t, "full nodes give all or none, and spill forks", fullNodesSpillForks)
}

// run leaves no sandbox and no tag to the next case. After a failure there is no next one.
func (f *fleet) run(t *testing.T, name string, test func(*testing.T, *fleet)) {
	if !t.Run(name, func(t *testing.T) {
		test(t, f)
		f.killAll(t)
		for _, tag := range slices.DeleteFunc(f.nodes[0].tagList(t), func(tag string) bool { return tag == "python" }) {
			require.NoError(t, f.nodes[0].DeleteSnapshot(within(t), tag, client.DeleteOptions{Force: true}))
		}
	}) {
		t.FailNow()
	}
}

// restart ends any drain, and gives each node more settings.
func (f *fleet) restart(t *testing.T, env ...[]string) {
	for i, n := range f.nodes {
		n.signal(t, syscall.SIGTERM)
		n.env = append(n.env, env[i]...)
		require.NoError(t, n.serve())
		for _, each := range f.nodes {
			each.awaitState(t, n, api.NodeReady)
		}
	}
}

func (f *fleet) killAll(t testing.TB) {
	sandboxes, err := f.nodes[0].Sandboxes(within(t))
	require.NoError(t, err)
	for _, sandbox := range sandboxes {
		require.NoError(t, f.nodes[0].Kill(within(t), sandbox.ID))
	}
	require.Zero(t, f.vmCount())
}

func anyNodeTakesAnyCall(t *testing.T, f *fleet) {
	owner, other, ctx := f.nodes[0], f.nodes[1], within(t)
	b := owner.hosting(t, 1)[0].through(other)
	b.requireOwnState(t)
	require.Equal(t, owner.name, b.refresh(t).Node)

	events := make(chan api.Event, 100)
	go func() { _ = other.Events(ctx, func(event api.Event) error { events <- event; return nil }) }()
	require.Equal(t, "ready", (<-events).Type)

	s := b.stream(t, "cat", message{"stdin": true})
	s.Write("one\n")
	s.Until("one")
	s.Resume(b.through(f.nodes[2]).dial(t))
	s.Write("two\n")
	s.Until("one\ntwo\n")
	s.Close()

	content := make([]byte, 3<<20)
	_, _ = rand.Read(content)
	require.NoError(t, other.Files(b.ID, "").Write(ctx, "/srv/a b%", 0o600, bytes.NewReader(content)))
	file, err := f.nodes[2].Files(b.ID, "").Open(ctx, "/srv/a b%")
	require.NoError(t, err)
	read, err := io.ReadAll(file)
	require.NoError(t, err)
	require.True(t, bytes.Equal(content, read))

	b.eval(t, guestServers)
	require.Contains(t, other.fetchText(t, "/v1/sandboxes/"+b.ID+"/ports/8000/proxy/a%2Fb?x=1;y"), "GET /a%2Fb?x=1;y ")

	child := b.fork(t, 1)[0]
	require.Equal(t, owner.name, child.Node, "a fork stays beside its source")
	child.kill(t)
	for _, want := range []string{"sandbox.created", "sandbox.removed"} {
		eventually(t, want+" is heard", func() bool {
			select {
			case event := <-events:
				return event.ID == child.ID && event.Type == want
			default:
				return false
			}
		})
	}
	missing, err := other.Renew(ctx, b.ID, child.ID)
	require.NoError(t, err)
	require.Equal(t, []string{child.ID}, missing)
	_, err = other.Sandbox(ctx, child.ID)
	require.ErrorIs(t, err, errdefs.NotFound)
	_, err = other.as(t, "wrong").Sandbox(ctx, b.ID)
	require.ErrorIs(t, err, errdefs.Unauthorized)
	require.Regexp(t, `(?s)node-0 +ready.*node-1 +ready.*node-2 +ready`, other.ok(t, "nodes"))
	require.Regexp(t, b.ID+" .* node-0$", other.ok(t, "ls"))
}

func tagsAreShared(t *testing.T, f *fleet) {
	source := f.nodes[0].hosting(t, 1)[0]
	source.branchWith(t, api.BranchRequest{Tag: "shared"})
	require.Contains(t, f.nodes[1].tagList(t), "shared")
	_, err := f.nodes[1].Branch(within(t), f.nodes[1].hosting(t, 1)[0].ID, api.BranchRequest{Tag: "shared"})
	require.ErrorIs(t, err, errdefs.Conflict)

	child := f.nodes[2].hosting(t, 1)[0]
	_, err = f.nodes[1].Rollback(within(t), child.ID, "shared")
	require.NoError(t, err)
	require.Equal(t, source.ID, child.sh(t, "cat /srv/mine"))

	require.NoError(t, f.nodes[1].DeleteSnapshot(within(t), "shared", client.DeleteOptions{Force: true}))
	for _, n := range f.nodes {
		_, err := n.Spawn(within(t), api.SpawnRequest{SnapshotTag: "shared"})
		require.ErrorIs(t, err, errdefs.NotFound)
	}
	require.Equal(t, source.ID, child.sh(t, "cat /srv/mine"))
}

func spawnsCostNoWrites(t *testing.T, f *fleet) {
	owner := f.nodes[0].newTenant(t, "counted", api.Quota{MaxSandboxes: new(100)})
	for _, caller := range []*daemon{f.nodes[0].daemon, owner} {
		eventually(t, "each Lease says that its node is empty", func() bool {
			nodes, err := f.nodes[0].Nodes(within(t))
			return err == nil && !slices.ContainsFunc(nodes, func(n api.Node) bool { return n.Running > 0 })
		})
		before, began := f.writes(t), time.Now()
		nodes := map[string]bool{}
		for _, child := range caller.spawn(t, 9) {
			nodes[child.Node] = true
		}
		after, seconds := f.writes(t), int(time.Since(began).Seconds())+1
		require.Greater(t, len(nodes), 1)
		require.Positive(t, before["snapshots"])
		for _, resource := range []string{"sandboxes", "snapshots", "tenants"} {
			require.Equal(t, before[resource], after[resource], resource)
		}
		// These follow the clock, whatever the number of children. A share's write may lose a race with the two others.
		require.LessOrEqual(t, after["rosters"]-before["rosters"], 3*(seconds+1))
		require.LessOrEqual(t, after["reservations"]-before["reservations"], 6*(seconds+2))
		t.Logf("writes in %d s: %d of rosters, %d of reservations", seconds, after["rosters"]-before["rosters"], after["reservations"]-before["reservations"])
		f.killAll(t)
	}
}

func quotasHoldAcrossNodes(t *testing.T, f *fleet) {
	token, ctx := f.nodes[0].newTenant(t, "few", api.Quota{MaxSandboxes: new(4)}).token(), within(t)
	var callers []*daemon
	for _, n := range f.nodes {
		callers = append(callers, n.as(t, token))
	}
	var calls sync.WaitGroup
	failures := make([]error, 9)
	for i := range failures {
		calls.Go(func() { _, failures[i] = callers[i%3].Spawn(ctx, api.SpawnRequest{SnapshotTag: "python"}) })
	}
	calls.Wait()
	for _, err := range failures {
		if err != nil {
			require.ErrorIs(t, err, errdefs.OverQuota)
		}
	}
	own, err := callers[1].Sandboxes(ctx)
	require.NoError(t, err)
	require.Len(t, own, 4)
	require.Equal(t, 4, f.vmCount())
	eventually(t, "each node counts all four", func() bool { return callers[2].usage(t).Sandboxes == 4 })

	// What was just killed does not count, and a call that waits gets what is freed.
	require.NoError(t, callers[0].Kill(ctx, own[0].ID))
	_, err = callers[1].Spawn(ctx, api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{N: new(2)}})
	require.ErrorIs(t, err, errdefs.OverQuota)
	callers[2].one(t)
	calls.Go(func() {
		_, err = callers[1].Spawn(ctx, api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{WaitSecs: new(patience.Seconds())}})
	})
	require.NoError(t, callers[0].Kill(ctx, own[1].ID))
	calls.Wait()
	require.NoError(t, err)

	stranger := f.nodes[1].newTenant(t, "stranger", api.Quota{})
	for _, sandbox := range own[2:] {
		_, err := stranger.Sandbox(ctx, sandbox.ID)
		require.ErrorIs(t, err, errdefs.NotFound)
	}
	require.NoError(t, f.nodes[2].DeleteTenant(ctx, "few"))
	for _, caller := range callers {
		_, err := caller.Sandboxes(ctx)
		require.ErrorIs(t, err, errdefs.Unauthorized)
	}
	eventually(t, "its sandboxes are gone", func() bool { return f.vmCount() == 0 })
}

func volumesDrawTheirSandboxes(t *testing.T, f *fleet) {
	mount := f.nodes[1].newVolume(t)
	children := f.nodes[2].mounting(t, 2, mount)
	for _, child := range children {
		require.Equal(t, f.nodes[1].name, child.Node)
	}
	children[0].sh(t, "echo hello >/data/greeting")
	require.Equal(t, "hello\n", f.nodes[0].volumeText(t, mount, "/greeting"))
	require.False(t, children[1].do(t, f.nodes[0].Pause).Stored)
}

func restartKeepsSandboxes(t *testing.T, f *fleet) {
	owner, other := f.nodes[0], f.nodes[1]
	b := owner.hosting(t, 1)[0].through(other)
	// As in the pod: its hook, and then the signal.
	require.Empty(t, owner.ok(t, "drain", "--if-cordoned"))
	owner.signal(t, syscall.SIGTERM)
	other.awaitState(t, owner, api.NodeRestarting)
	listed, err := other.Sandboxes(within(t))
	require.NoError(t, err)
	require.Len(t, listed, 1)
	require.Equal(t, "running", listed[0].State)
	require.NotEqual(t, owner.name, other.one(t).Node)

	alone := &daemon{dir: owner.dir}
	require.Contains(t, alone.forkd("serve").stderr, "belongs to a node of a cluster")
	require.NoError(t, owner.serve())
	b.requireOwnState(t)
	require.Equal(t, b.Pid, b.refresh(t).Pid)
	for _, n := range f.nodes {
		n.awaitState(t, owner, api.NodeReady)
	}
}

func accessIsNarrow(t *testing.T, f *fleet) {
	for _, path := range []string{"/api/v1/namespaces/forkd/secrets", "/api/v1/namespaces/forkd/secrets/forkd-settings", "/api/v1/namespaces/forkd/pods", "/api/v1/nodes",
		"/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"} {
		require.ErrorContains(t, f.kube.CallAs(f.kube.NodeToken, http.MethodGet, path, nil, nil), "403", path)
	}
	var secret struct{ Data map[string][]byte }
	require.NoError(t, f.kube.Call(http.MethodGet, "/api/v1/namespaces/forkd/secrets/forkd-cluster", nil, &secret))
	require.Equal(t, f.nodes[2].token(), string(secret.Data["token"]))

	// Not even the administrator's token opens the port of the nodes, or their routes on the other.
	post := func(url string) (int, error) {
		request, err := http.NewRequestWithContext(within(t), http.MethodPost, url+"/peer/v1/select", strings.NewReader("{}"))
		require.NoError(t, err)
		request.Header = f.nodes[0].bearer()
		response, err := (&http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}).RoundTrip(request)
		if err != nil {
			return 0, err
		}
		return response.StatusCode, response.Body.Close()
	}
	_, err := post("https://" + f.nodes[0].peerAddress)
	require.Error(t, err)
	status, err := post(f.nodes[0].URL())
	require.NoError(t, err)
	require.Equal(t, http.StatusNotFound, status)
}

func fullNodesSpillForks(t *testing.T, f *fleet) {
	_, err := f.nodes[0].Spawn(within(t), api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{N: new(5)}})
	require.ErrorIs(t, err, errdefs.Unavailable)
	require.Zero(t, f.vmCount())

	source := f.nodes[0].hosting(t, 1)[0]
	var places []string
	for _, child := range source.fork(t, 3) {
		places = append(places, child.Node)
		require.Equal(t, [2]string{source.ID, source.ID}, [2]string{text(child.ForkedFrom), child.sh(t, "cat /srv/mine")})
	}
	require.ElementsMatch(t, []string{"node-0", "node-1", "node-1"}, places)
}

func TestANodeThatCannotJoinSaysWhy(t *testing.T) {
	testenv.RequireHypervisor(t, "qemu")
	causes := map[string][]string{
		"must run in a pod or have cluster.kubeconfig": {"KUBERNETES_SERVICE_HOST="},
		"cluster.address must say":                     {"FORKD_CLUSTER_LISTEN=0.0.0.0:0"},
	}
	if shared.one(t).Isolation == "emulated" {
		causes["refusing to listen on 0.0.0.0:0"] = []string{"FORKD_CLUSTER_LISTEN=0.0.0.0:0", "FORKD_CLUSTER_ADDRESS=127.0.0.1:1"}
	}
	for cause, env := range causes {
		d := newDir(t, append([]string{"FORKD_CLUSTER_STORE=s3://bucket/path", "FORKD_CLUSTER_LISTEN=127.0.0.1:0"}, env...)...)
		require.Contains(t, d.forkd("serve").stderr, cause)
	}
}
