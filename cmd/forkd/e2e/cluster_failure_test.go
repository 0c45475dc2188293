package e2e

import (
	"errors"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

func (b box) store(t testing.TB) {
	t.Helper()
	require.True(t, b.do(t, b.daemon.Pause).Stored)
}

func (b box) requireFailed(t testing.TB, reason string) {
	t.Helper()
	sandbox := b.refresh(t)
	require.Equal(t, "failed", sandbox.State)
	require.Contains(t, text(sandbox.Reason), reason)
	_, err := b.daemon.Eval(within(t), b.ID, api.EvalRequest{Code: "1"})
	require.ErrorIs(t, err, errdefs.Conflict)
}

// awaitRoster waits until the cluster would know of a sandbox without its node.
func (f *fleet) awaitRoster(t testing.TB, b box) {
	eventually(t, "a roster has "+b.ID, func() bool {
		var rosters string
		require.NoError(t, f.kube.Call(http.MethodGet, "/apis/forkd.github.io/v1/namespaces/forkd/rosters", nil, &rosters))
		return strings.Contains(rosters, b.ID)
	})
}

// untilAvailable repeats a call that may be answered with 503 while a node gets back in touch.
func untilAvailable(t testing.TB, call func() error) {
	t.Helper()
	eventually(t, "the cluster is back", func() bool {
		err := call()
		if !errors.Is(err, errdefs.Unavailable) {
			require.NoError(t, err)
		}
		return err == nil
	})
}

func aNodeIsLost(t *testing.T, f *fleet) {
	testenv.Slow(t)
	lost, other := f.nodes[0], f.nodes[1]
	boxes := lost.hosting(t, 3)
	running, stored, woken := boxes[0], boxes[1], boxes[2]
	tag := running.branch(t)
	stored.store(t)
	woken.store(t)
	woken.eval(t, "later = 1")
	killed := running.fork(t, 1)[0] // last, so that a roster which has it knows of the resume too
	f.awaitRoster(t, killed)
	lost.crash(t)
	other.awaitState(t, lost, api.NodeLost)

	running.through(other).requireFailed(t, "node-0 was lost")
	woken.through(other).requireFailed(t, "node-0 was lost") // and not restarted from what the store has
	killed.through(other).kill(t)
	// Two nodes are asked at once, and one VM results.
	var calls sync.WaitGroup
	var failures [2]error
	for i, n := range f.nodes[1:] {
		n.awaitState(t, lost, api.NodeLost)
		calls.Go(func() { _, failures[i] = n.Resume(within(t), stored.ID) })
	}
	calls.Wait()
	require.NoError(t, errors.Join(failures[:]...))
	require.Equal(t, 1, f.vmCount())
	stored.through(other).requireOwnState(t)
	require.Equal(t, running.ID, other.childOf(t, tag).sh(t, "cat /srv/mine"))

	require.NoError(t, lost.serve())
	other.awaitState(t, lost, api.NodeReady)
	stored.requireOwnState(t)
	require.NotEqual(t, lost.name, stored.refresh(t).Node)
	require.Empty(t, lost.vmms())
	require.Equal(t, "failed", running.through(other).refresh(t).State)
	_, err := other.Sandbox(within(t), killed.ID)
	require.ErrorIs(t, err, errdefs.NotFound)
}

func aNodeIsCutOff(t *testing.T, f *fleet) {
	other, far := f.nodes[0], f.nodes[1]
	boxes := far.hosting(t, 2)
	running, stored := boxes[0], boxes[1]
	stored.store(t)
	f.awaitRoster(t, stored)
	hanging := running.through(other).start(t, "sleep 100000")
	far.toAPI.cut.Lock()
	far.fromPeers.cut.Lock()
	mend := sync.OnceFunc(func() { far.toAPI.cut.Unlock(); far.fromPeers.cut.Unlock() })
	defer mend()
	other.awaitState(t, far, api.NodeLost)

	require.Error(t, (<-hanging).err, "a forwarded call ends with its node")
	running.through(other).requireFailed(t, "was lost")
	stored.through(other).requireOwnState(t)
	stored.through(other).eval(t, "later = 2")
	// It still has its copy, and must not wake that.
	_, err := far.Resume(within(t), stored.ID)
	require.ErrorIs(t, err, errdefs.Unavailable)
	running.requireOwnState(t)
	require.Len(t, far.vmms(), 1)

	mend()
	other.awaitState(t, far, api.NodeReady)
	running.requireFailed(t, "cut off")
	eventually(t, "it has ended what was reported as failed", func() bool { return len(far.vmms()) == 0 })
	untilAvailable(t, func() error { _, err := far.Resume(within(t), stored.ID); return err })
	require.Equal(t, "2", stored.eval(t, "later"))
	require.Equal(t, 1, f.vmCount())
}

func nodesAreDrained(t *testing.T, f *fleet) {
	testenv.Slow(t)
	first, ctx := f.nodes[1], within(t) // an earlier case has made this one the home of volumes
	boxes := first.hosting(t, 2)
	boxes[1].store(t)
	bound := first.mounting(t, 1, first.newVolume(t))[0]
	s := boxes[0].stream(t, "echo one; cat", message{"stdin": true})
	s.Until("one")

	drained, err := first.Drain(ctx, api.DrainRequest{})
	require.NoError(t, err)
	require.ElementsMatch(t, []string{boxes[0].ID, boxes[1].ID}, drained.Moved)
	require.Equal(t, []string{bound.ID}, drained.Stayed)
	require.Zero(t, f.vmCount())
	listed, err := f.nodes[0].Sandboxes(ctx)
	require.NoError(t, err)
	require.Len(t, listed, 3)
	for _, b := range boxes {
		b.requireOwnState(t)
	}
	s.Resume(boxes[0].dial(t))
	s.Write("two\n")
	s.Until("one\ntwo\n")
	s.Close()
	for _, child := range first.spawn(t, 2) {
		require.NotEqual(t, first.name, child.Node)
		child.kill(t)
	}

	// `kubectl drain` cordons a node, and leaves the pod of a DaemonSet alone.
	second, last := f.nodes[0], f.nodes[2]
	if boxes[0].refresh(t).Node == last.name {
		second, last = last, second
	}
	cordoned := map[string]any{"metadata": map[string]any{"name": second.name}, "spec": map[string]any{"unschedulable": true}}
	require.NoError(t, f.kube.Call(http.MethodPost, "/api/v1/nodes", cordoned, nil))
	eventually(t, "it has moved again", func() bool { return boxes[0].refresh(t).Node == last.name })
	second.ok(t, "drain", "--if-cordoned")
	require.Empty(t, second.vmms())
	for _, b := range boxes {
		b.requireOwnState(t)
		require.Equal(t, last.name, b.refresh(t).Node)
	}
	require.NoError(t, f.kube.Call(http.MethodDelete, "/api/v1/nodes/"+second.name, nil, nil))
	last.awaitState(t, second, api.NodeReady)
}

func theAPIServerIsDown(t *testing.T, f *fleet) {
	owner, other, ctx := f.nodes[0], f.nodes[1], within(t)
	boxes := owner.hosting(t, 2)
	running, stored := boxes[0].through(other), boxes[1].through(other)
	stored.store(t)
	tag := running.branch(t)
	earlier := map[*node]int{owner: len(owner.log()), other: len(other.log())}
	f.kube.API.Stop()
	for _, n := range f.nodes {
		eventually(t, n.name+" notices", func() bool { return strings.Contains(n.log()[earlier[n]:], "disconnected from the cluster") })
	}

	running.sh(t, "sleep 14") // longer than a Lease
	running.requireOwnState(t)
	_, err := other.Resume(ctx, stored.ID)
	require.ErrorIs(t, err, errdefs.Unavailable)
	require.ErrorContains(t, err, "API server")
	_, err = other.Branch(ctx, running.ID, api.BranchRequest{Tag: "refused"})
	require.ErrorIs(t, err, errdefs.Unavailable)
	require.Equal(t, running.ID, other.childOf(t, tag).sh(t, "cat /srv/mine"))
	late := running.fork(t, 1)[0]
	require.False(t, late.do(t, other.Pause).Stored)
	owner.signal(t, syscall.SIGTERM)
	require.NoError(t, owner.serve())
	running.requireOwnState(t)

	require.NoError(t, f.kube.API.Start())
	untilAvailable(t, func() error { _, err := other.Resume(ctx, stored.ID); return err })
	stored.requireOwnState(t)
	running.requireOwnState(t)
	eventually(t, "what was paused meanwhile is stored", func() bool { return late.refresh(t).Stored })
	require.ElementsMatch(t, []string{"python", tag}, other.tagList(t))
}

func theStoreIsDown(t *testing.T, f *fleet) {
	owner, other, ctx := f.nodes[0], f.nodes[1], within(t)
	boxes := owner.hosting(t, 2)
	running, late := boxes[0].through(other), boxes[1].through(other)
	tag := running.branch(t)
	far := other.hosting(t, 1)[0]
	f.store.Stop()

	running.requireOwnState(t)
	other.one(t).kill(t)
	var calls sync.WaitGroup // together, since each waits until it gives the store up
	var branchErr, rollbackErr error
	calls.Go(func() { _, branchErr = other.Branch(ctx, running.ID, api.BranchRequest{Tag: "refused"}) })
	calls.Go(func() { _, rollbackErr = other.Rollback(ctx, far.ID, tag) })
	paused, err := other.Pause(ctx, late.ID)
	calls.Wait()
	require.ErrorIs(t, branchErr, errdefs.Unavailable)
	require.ErrorContains(t, branchErr, "the store does not answer")
	require.ErrorIs(t, rollbackErr, errdefs.Unavailable)
	far.requireOwnState(t)
	require.NoError(t, err)
	require.False(t, paused.Stored)

	require.NoError(t, f.store.Start())
	eventually(t, "what was paused meanwhile is stored", func() bool { return late.refresh(t).Stored })
	require.ElementsMatch(t, []string{"python", tag}, other.tagList(t))
	owner.ok(t, "drain")
	late.requireOwnState(t)
	require.Equal(t, running.ID, other.childOf(t, tag).sh(t, "cat /srv/mine"))
}
