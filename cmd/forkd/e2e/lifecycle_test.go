package e2e

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

func TestPause(t *testing.T) {
	testenv.SlowInLab(t)
	d := newDaemon(t)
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

	// What booted can be forked like any other.
	b.sh(t, "echo booted >/run/memory")
	require.Equal(t, "booted", b.fork(t, 1)[0].sh(t, "cat /run/memory"))
}

func TestDeadlines(t *testing.T) {
	testenv.NotInLab(t)
	b := shared.one(t)
	update := func(patch api.SandboxPatch) { require.NoError(t, failure(shared.Update(within(t), b.ID, patch))) }
	ended := b.start(t, "sleep 1; echo done")
	update(api.SandboxPatch{IdlePauseSecs: new(0.3)})
	// Had it been paused meanwhile, nothing would wake it and the command would never end.
	require.Equal(t, "done\n", (<-ended).Stdout)
	eventually(t, "it is paused", func() bool { return b.refresh(t).State == "paused" })

	update(api.SandboxPatch{IdlePauseSecs: new(0.0)})
	require.Equal(t, "2", b.eval(t, "1 + 1"))
	update(api.SandboxPatch{LeaseSecs: new(0.2)})
	eventually(t, "it is abandoned", func() bool { return b.refresh(t).AbandonedAtUnix != nil })

	update(api.SandboxPatch{TTLSecs: new(0.2)})
	eventually(t, "it is gone", func() bool { return errors.Is(failure(shared.Sandbox(within(t), b.ID)), errdefs.NotFound) })
}

func TestAWorkspaceIsSuspendedAndResumed(t *testing.T) {
	testenv.NotInLab(t)
	ctx := within(t)
	live := func(w api.Workspace, err error) box {
		require.NoError(t, err)
		return box{api.Sandbox{ID: w.LiveSandboxID}, shared}
	}
	first := live(shared.CreateWorkspace(ctx, api.WorkspaceRequest{Name: "desk", SnapshotTag: "python"}))
	t.Cleanup(func() { require.NoError(t, shared.DeleteWorkspace(ctx, "desk")) })
	first.eval(t, "kept = 1")
	pid := *first.refresh(t).Pid
	require.NoError(t, failure(shared.SuspendWorkspace(ctx, "desk")))
	require.False(t, isAlive(pid))
	require.Equal(t, "1", live(shared.ResumeWorkspace(ctx, "desk")).eval(t, "kept"))
}
