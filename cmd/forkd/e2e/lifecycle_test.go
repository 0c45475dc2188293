package e2e

import (
	"errors"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

func TestPause(t *testing.T) {
	testenv.SlowInLab(t)
	d, ctx := newDaemon(t), within(t)
	labels := map[string]string{"kept": "yes"}
	b := d.spawnFrom(t, "python", api.ChildOptions{Labels: labels})[0]
	b.eval(t, lineage)
	whole := ""

	t.Run("it has no process, any call wakes it, and repeating that loses nothing", func(t *testing.T) {
		for range rounds(10) {
			paused := b.do(t, d.Pause)
			require.Equal(t, []any{"paused", (*int)(nil)}, []any{paused.State, paused.Pid})
			require.Empty(t, d.leftovers())
			whole += "p"
			b.live(t, "p", whole)
		}
		now := b.refresh(t)
		require.Equal(t, []any{"running", labels, uint64(0)}, []any{now.State, now.Labels, now.Epoch})
	})
	t.Run("waking keeps the generators' course and mends the clock", func(t *testing.T) {
		b.eval(t, "import random; random.seed(5)")
		b.do(t, d.Pause)
		b.do(t, d.Pause)
		time.Sleep(2 * time.Second)
		require.Equal(t, "running", b.do(t, d.Resume).State)
		requireRightClock(t, b)
		require.Equal(t, "True", b.eval(t, "random.random() == random.Random(5).random()"))
	})
	t.Run("it can be forked and branched in its sleep, and outlasts the daemon", func(t *testing.T) {
		b.do(t, d.Pause)
		d.signal(t, syscall.SIGKILL)
		require.NoError(t, d.serve())
		child, tag := b.fork(t, 1)[0], b.branch(t)
		require.Equal(t, "paused", b.refresh(t).State)
		b.kill(t)
		child.live(t, "c", whole+"c")
		named := d.childOf(t, tag)
		named.live(t, "n", whole+"n")
		child.kill(t)
		named.kill(t)
		require.NoError(t, d.DeleteSnapshot(ctx, tag, client.DeleteOptions{}))
		require.Len(t, entries(t, d.dir+"/layers"), 1)
	})
	t.Run("killing it ends the calls that waited", func(t *testing.T) {
		other := d.one(t)
		ended := other.start(t, "sleep 9000")
		other.do(t, d.Pause)
		other.kill(t)
		require.ErrorIs(t, (<-ended).err, errdefs.NotFound)
	})
}

func TestRollback(t *testing.T) {
	b := shared.spawnFrom(t, "python", api.ChildOptions{Labels: map[string]string{"kept": "yes"}, Env: map[string]string{"OWN": "kept"}, TTLSecs: new(3600.0)})[0]
	b.eval(t, lineage)
	b.live(t, "a", "a")
	tag, machine := b.branch(t), b.sh(t, "cat /etc/machine-id")
	rollBack := func(tag string) api.Sandbox {
		after, err := shared.Rollback(within(t), b.ID, tag)
		require.NoError(t, err)
		require.Equal(t, []any{b.ID, b.Labels, b.ExpiresAtUnix, "running"}, []any{after.ID, after.Labels, after.ExpiresAtUnix, after.State})
		return after
	}
	for round := range rounds(8) {
		b.live(t, "b", "ab")
		require.Equal(t, uint64(round+1), rollBack(tag).Epoch)
	}

	_, err := shared.Rollback(within(t), b.ID, "absent")
	require.ErrorIs(t, err, errdefs.NotFound)
	b.live(t, "c", "ac")

	ended := b.start(t, "sleep 9000")
	rollBack("python")
	require.ErrorIs(t, (<-ended).err, errdefs.RolledBack)
	require.Equal(t, b.ID+" kept "+machine, b.sh(t, "test ! -e /srv/history; echo $(hostname) $OWN $(cat /etc/machine-id)"))
}

func TestRestartBootsFromTheDisk(t *testing.T) {
	testenv.Slow(t)
	b := shared.one(t)
	b.sh(t, "echo before a branch >/srv/notes; : >/run/memory")
	b.branch(t)
	b.sh(t, "echo not synced >>/srv/notes")
	b.do(t, shared.Pause)
	require.Equal(t, uint64(1), b.do(t, shared.Restart).Epoch)
	require.Equal(t, "before a branch\nnot synced\n"+b.ID, b.sh(t, "test ! -e /run/memory; cat /srv/notes; hostname"))

	// What booted can be forked like any other, and survives its own failure.
	b.sh(t, "echo booted >/run/memory; echo synced >>/srv/notes; sync")
	require.Equal(t, "booted", b.fork(t, 1)[0].sh(t, "cat /run/memory"))
	require.NoError(t, syscall.Kill(*b.refresh(t).Pid, syscall.SIGKILL))
	eventually(t, "it has failed", func() bool { return b.refresh(t).State == "failed" })
	_, err := shared.Fork(within(t), b.ID, api.ChildOptions{})
	require.ErrorContains(t, err, "can be restarted")
	require.Nil(t, b.do(t, shared.Restart).Reason)
	require.True(t, strings.HasSuffix(b.sh(t, "cat /srv/notes"), "not synced\nsynced"))
}

func TestDeadlines(t *testing.T) {
	testenv.NotInLab(t)
	d, ctx := newDaemon(t), within(t)
	update := func(b box, patch api.SandboxPatch) api.Sandbox {
		updated, err := d.Update(ctx, b.ID, patch)
		require.NoError(t, err)
		return updated
	}
	isGone := func(b box) bool {
		_, err := d.Sandbox(ctx, b.ID)
		return errors.Is(err, errdefs.NotFound)
	}
	b := d.one(t)

	t.Run("a sandbox is paused when idle, and not while a command runs", func(t *testing.T) {
		ended := b.start(t, "sleep 3; echo done")
		update(b, api.SandboxPatch{IdlePauseSecs: new(0.3)})
		// Had it been paused meanwhile, nothing would wake it and the command would never end.
		require.Equal(t, "done\n", (<-ended).Stdout)
		eventually(t, "it is paused", func() bool { return b.refresh(t).State == "paused" })
		require.Equal(t, "2", b.eval(t, "1 + 1"))
		eventually(t, "it is paused again", func() bool { return b.refresh(t).State == "paused" })
	})
	t.Run("a patch changes only what it names", func(t *testing.T) {
		updated := update(b, api.SandboxPatch{Labels: map[string]string{"a": "b"}, TTLSecs: new(3600.0)})
		require.Equal(t, []any{"paused", 0.3}, []any{updated.State, *updated.IdlePauseSecs})
		require.InDelta(t, time.Now().Unix()+3600, *updated.ExpiresAtUnix, patience.Seconds())
		updated = update(b, api.SandboxPatch{TTLSecs: new(0.0)})
		require.Equal(t, []any{(*float64)(nil), "b"}, []any{updated.ExpiresAtUnix, updated.Labels["a"]})
	})
	t.Run("sandboxes and snapshots go when their time is up, across a restart too", func(t *testing.T) {
		b.branchWith(t, api.BranchRequest{TTLSecs: 2})
		update(b, api.SandboxPatch{TTLSecs: new(2.0)})
		d.signal(t, syscall.SIGTERM)
		require.NoError(t, d.serve())
		brief := d.spawnFrom(t, "python", api.ChildOptions{TTLSecs: new(0.2)})[0]
		eventually(t, "both are gone", func() bool { return isGone(b) && isGone(brief) })
		eventually(t, "their space is free", func() bool { return len(entries(t, d.dir+"/layers")) == 1 && len(d.leftovers()) == 0 })
	})
}

func TestWorkspaces(t *testing.T) {
	testenv.NotInLab(t)
	d, ctx := newDaemon(t), within(t)
	name := strings.Repeat("w", 64)
	must := func(w api.Workspace, err error) api.Workspace {
		require.NoError(t, err)
		return w
	}
	live := func(w api.Workspace) box { return box{api.Sandbox{ID: w.LiveSandboxID}, d} }
	w := must(d.CreateWorkspace(ctx, api.WorkspaceRequest{Name: name, SnapshotTag: "python"}))
	live(w).eval(t, "count = 0")
	for range 2 {
		before := w.LiveSandboxID
		live(w).eval(t, "count += 1")
		w = must(d.SuspendWorkspace(ctx, name))
		require.Equal(t, []string{"suspended", ""}, []string{w.Status, w.LiveSandboxID})
		require.Empty(t, d.leftovers())
		w = must(d.ResumeWorkspace(ctx, name))
		require.NotEqual(t, before, w.LiveSandboxID)
	}
	d.signal(t, syscall.SIGTERM)
	require.NoError(t, d.serve())
	require.Equal(t, "2", live(must(d.Workspace(ctx, name))).eval(t, "count"))
	d.requireRefusals(t, []refusal{
		{"POST /v1/workspaces", `{"name":"` + name + `","snapshot_tag":"python"}`, 409, "already exists"},
		{"POST /v1/workspaces", `{"name":"a/b","snapshot_tag":"python"}`, 400, "name"},
		{"POST /v1/workspaces", `{"name":"other","snapshot_tag":"absent"}`, 404, "snapshot absent"},
		{"POST /v1/workspaces/" + name + "/resume", ``, 400, "already running"},
		{"POST /v1/workspaces/absent/suspend", `{"diff":true}`, 404, "workspace absent not found"},
	})
	live(w).kill(t)
	require.Equal(t, "stale", must(d.Workspace(ctx, name)).Status)
	require.NoError(t, d.DeleteWorkspace(ctx, name))
	listed, err := d.Workspaces(ctx)
	require.NoError(t, err)
	require.Empty(t, listed)
	require.Len(t, entries(t, d.dir+"/layers"), 1)
}
