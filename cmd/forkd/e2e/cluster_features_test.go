package e2e

import (
	"encoding/json"
	"net/http"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/errdefs"
)

func buildsReachEveryNode(t *testing.T, f *fleet) {
	f.nodes[0].ok(t, "snapshot", "--tag", "built", "--from", "python", "--run", "echo built >/srv/built")
	for _, n := range f.nodes {
		detail, err := n.SnapshotInfo(within(t), "built")
		require.NoError(t, err)
		require.Equal(t, "python", detail.ParentTag)
		b := n.hosting(t, 1)[0]
		_, err = n.Rollback(within(t), b.ID, "built")
		require.NoError(t, err)
		require.Equal(t, "built", b.sh(t, "cat /srv/built"))
	}
	require.NoError(t, f.nodes[1].DeleteSnapshot(within(t), "built", client.DeleteOptions{}))
}

func copiesAreDropped(t *testing.T, f *fleet) {
	small := f.nodes[1]
	layers := func() int {
		found, _ := filepath.Glob(filepath.Join(small.dir, "layers", "*"))
		return len(found)
	}
	source := f.nodes[0].hosting(t, 1)[0]
	tag := source.branch(t)
	for range 2 {
		b := small.hosting(t, 1)[0]
		_, err := small.Rollback(within(t), b.ID, tag)
		require.NoError(t, err)
		require.Equal(t, source.ID, b.sh(t, "cat /srv/mine"))
		held := layers()
		b.kill(t)
		eventually(t, "its copy is dropped", func() bool { return layers() < held })
		require.Contains(t, small.tagList(t), tag)
	}
}

func repeatsMeet(t *testing.T, f *fleet) {
	var ids [2][]string
	for i, n := range f.nodes {
		status, reply := n.postWithKey(t, "one-call", "/v1/sandboxes", `{"snapshot_tag": "python", "n": 6}`)
		require.Equal(t, http.StatusCreated, status, reply)
		var children []api.Sandbox
		require.NoError(t, json.Unmarshal([]byte(reply), &children))
		for _, child := range children {
			ids[i] = append(ids[i], child.ID)
		}
	}
	require.ElementsMatch(t, ids[0], ids[1])
	require.Equal(t, 6, f.vmCount())
}

func workspacesHaveOneNode(t *testing.T, f *fleet) {
	home, other, ctx := f.nodes[1], f.nodes[0], within(t)
	made, err := home.CreateWorkspace(ctx, api.WorkspaceRequest{Name: "work", SnapshotTag: "python"})
	require.NoError(t, err)
	box{api.Sandbox{ID: made.LiveSandboxID}, other.daemon}.eval(t, "kept = 1")
	_, err = other.SuspendWorkspace(ctx, "work")
	require.NoError(t, err)
	resumed, err := other.ResumeWorkspace(ctx, "work")
	require.NoError(t, err)
	b := box{api.Sandbox{ID: resumed.LiveSandboxID}, other.daemon}
	require.Equal(t, [2]string{"1", home.name}, [2]string{b.eval(t, "kept"), b.refresh(t).Node})
	require.NoError(t, other.DeleteWorkspace(ctx, "work"))
}

func aMoveKeepsAll(t *testing.T, f *fleet) {
	owner, ctx := f.nodes[0].newTenant(t, "mover", api.Quota{MaxSandboxes: new(2)}), within(t)
	b := owner.spawnFrom(t, "python", api.ChildOptions{
		Env: map[string]string{"A": "1"}, Labels: map[string]string{"job": "x"}, SelfForkLimit: new(1), Checkpoints: new(api.Checkpoints(4)), TTLSecs: new(3600.0),
	})[0]
	from, to := f.nodes[0], f.nodes[1]
	if b.Node == to.name {
		from, to = to, from
	}
	b.eval(t, "forkd.outbox.message('once')")
	require.Len(t, b.release(t), 1)
	b.eval(t, "if forkd.fork(1): forkd.exit('from the child')")
	before, err := owner.History(ctx, b.ID)
	require.NoError(t, err)

	drained, err := from.Drain(ctx, api.DrainRequest{})
	require.NoError(t, err)
	require.Len(t, drained.Moved, 2)
	moved := b.refresh(t)
	require.Equal(t, []any{to.name, "mover", b.Labels, b.ExpiresAtUnix}, []any{moved.Node, moved.Tenant, moved.Labels, moved.ExpiresAtUnix})
	after, err := owner.History(ctx, b.ID)
	require.NoError(t, err)
	require.Len(t, after, len(before))
	_, err = owner.Undo(ctx, b.ID, api.UndoRequest{})
	require.ErrorIs(t, err, errdefs.Conflict)

	require.Equal(t, "['from the child']", b.eval(t, "[child.value for child in forkd.wait()]"))
	require.Equal(t, "1", b.sh(t, "echo $A"))
	require.Empty(t, b.release(t), "what was released is not released again")
	b.eval(t, "later = 1")
	_, err = owner.Undo(ctx, b.ID, api.UndoRequest{})
	require.NoError(t, err)
	require.Equal(t, "False", b.eval(t, "'later' in globals()"))
	b.kill(t)
	eventually(t, "no record of them is left", func() bool {
		var records struct{ Items []any }
		require.NoError(t, f.kube.Call(http.MethodGet, "/apis/forkd.github.io/v1/namespaces/forkd/sandboxes", nil, &records))
		return len(records.Items) == 0
	})
}
