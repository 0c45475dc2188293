package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// editManifests restarts the daemon with every manifest changed.
func (d *daemon) editManifests(t testing.TB, edit func(manifest map[string]any)) {
	d.signal(t, syscall.SIGTERM)
	paths, _ := filepath.Glob(d.dir + "/snapshots/*/manifest.json")
	for _, path := range paths {
		var manifest map[string]any
		require.NoError(t, fsutil.ReadJSON(path, &manifest))
		edit(manifest)
		require.NoError(t, fsutil.WriteJSON(path, manifest))
	}
	require.NoError(t, d.serve())
}

// changeCPU leaves the data directory with no memory that can be restored.
func (d *daemon) changeCPU(t testing.TB) {
	d.editManifests(t, func(manifest map[string]any) { manifest["hypervisor"].(map[string]any)["cpu"] = "Another CPU" })
}

func (d *daemon) listed(t testing.TB, tag string) api.Snapshot {
	t.Helper()
	snapshots, err := d.Snapshots(within(t))
	require.NoError(t, err)
	for _, snapshot := range snapshots {
		if snapshot.Tag == tag {
			return snapshot
		}
	}
	require.Fail(t, "no snapshot is called "+tag)
	return api.Snapshot{}
}

func (d *daemon) boot(t testing.TB, tag string) box {
	return d.spawnFrom(t, tag, api.ChildOptions{Cold: true})[0]
}

// note writes through the API, through a command, and over a file that is on the disk.
func (b box) note(t testing.TB, word string) {
	b.sh(t, "echo "+word+" >/srv/by-command; echo "+word+" | dd of=/srv/in-place conv=notrunc")
	b.filesAs("").put(t, "/srv/by-api", word+"\n")
}

func (b box) requireNote(t testing.TB, word string) {
	t.Helper()
	require.Equal(t, word+" "+word+" "+word, b.sh(t, "echo $(cat /srv/by-command /srv/in-place /srv/by-api)"))
}

// writesLate returns a sandbox whose kernel writes nothing back by itself, however slow the test is.
func (d *daemon) writesLate(t testing.TB) box {
	b := d.one(t)
	b.sh(t, "echo 0 >/proc/sys/vm/dirty_writeback_centisecs; echo old >/srv/in-place; sync")
	return b
}

func TestFilesDoNotDependOnSavedMemory(t *testing.T) {
	d := newDaemon(t)
	b := d.writesLate(t)
	b.note(t, "one")
	branch := b.branchWith(t, api.BranchRequest{})
	b.note(t, "two")
	require.NoError(t, failure(d.Update(within(t), b.ID, api.SandboxPatch{Checkpoints: new(api.Checkpoints(1))})))
	b.sh(t, "true")
	steps := b.history(t)
	checkpoint := text(steps[len(steps)-1].Checkpoint)
	require.NoError(t, failure(d.Compact(within(t), checkpoint, "checkpoint"))) // a copy, which later steps do not thin out
	b.note(t, "six")
	require.Empty(t, b.do(t, d.Pause).Warning+branch.Warning)
	d.changeCPU(t)

	t.Run("a paused sandbox is booted only when that is asked for", func(t *testing.T) {
		_, err := d.Exec(within(t), b.ID, api.ExecRequest{Args: []string{"true"}})
		require.ErrorIs(t, err, errdefs.Conflict)
		require.ErrorContains(t, err, "Another CPU")
		require.Equal(t, "paused", b.refresh(t).State)
		require.Empty(t, b.do(t, d.Restart).Warning)
		b.requireNote(t, "six")
	})
	t.Run("a branch", func(t *testing.T) {
		require.False(t, d.listed(t, branch.Tag).Bootable)
		require.ErrorContains(t, failure(d.Spawn(within(t), api.SpawnRequest{SnapshotTag: branch.Tag})), "Another CPU")
		d.boot(t, branch.Tag).requireNote(t, "one")
	})
	t.Run("a checkpoint", func(t *testing.T) { d.boot(t, "checkpoint").requireNote(t, "two") })
}

func TestFilesAreFetchedFromMemoryThatWasNotFlushed(t *testing.T) {
	testenv.NotInLab(t)
	d := newDaemon(t)
	b := d.writesLate(t)
	b.note(t, "one")
	b.fork(t, 1)
	// A fork does not flush, so with a tag its snapshot is like a branch of the first release.
	d.editManifests(t, func(manifest map[string]any) {
		if manifest["branched_from"] == b.ID {
			manifest["tag"] = "unflushed"
		}
	})
	require.Contains(t, d.listed(t, "unflushed").Warning, "may be behind")

	t.Run("for a cold spawn", func(t *testing.T) {
		cold := d.boot(t, "unflushed")
		require.Empty(t, cold.Warning)
		cold.requireNote(t, "one")
	})
	t.Run("for a build with another size", func(t *testing.T) {
		built, err := d.CreateSnapshot(within(t), api.SnapshotRequest{Tag: "smaller", From: "unflushed", MemoryMiB: new(int64(384))})
		require.NoError(t, err)
		require.Empty(t, built.Warning)
		d.childOf(t, "smaller").requireNote(t, "one")
	})
}

func TestGuestThatDoesNotFlushIsSavedWithAWarning(t *testing.T) {
	testenv.NotInLab(t)
	b := shared.one(t)
	b.sh(t, "echo kept >/srv/synced; sync; (sleep 1; kill -STOP $PPID; echo the agent has stopped >/dev/console) &")
	eventually(t, "the agent has stopped", func() bool {
		console, _ := os.ReadFile(instanceOf(*b.Pid) + "/vmm.log")
		return strings.Contains(string(console), "the agent has stopped")
	})
	require.Contains(t, b.do(t, shared.Pause).Warning, "may be behind")
	require.Contains(t, b.branchWith(t, api.BranchRequest{}).Warning, "may be behind")
	require.Contains(t, b.do(t, shared.Restart).Warning, "may be behind")
	require.Equal(t, "kept", b.sh(t, "cat /srv/synced"))
}

func TestForkAtAStepInheritsAsAnyForkDoes(t *testing.T) {
	b := shared.spawnFrom(t, "python", api.ChildOptions{
		Checkpoints: new(api.Checkpoints(5)), Network: &api.Network{Allow: []string{}}, TTLSecs: new(3600.0), Labels: map[string]string{"a": "b"},
	})[0]
	b.eval(t, "x = 1")
	b.eval(t, "x = 2")
	children, err := shared.ForkAt(within(t), b.ID, 2, api.ChildOptions{})
	child := shared.own(t, children, err)[0]
	require.Equal(t, "1", child.eval(t, "x"))
	require.Equal(t, []any{b.ID, 1, []string{}, b.Labels}, []any{text(child.ForkedFrom), child.ForkedAfter, child.Network.Allow, child.Labels})
	require.NotNil(t, child.ExpiresAtUnix)
	require.ErrorIs(t, failure(shared.ForkAt(within(t), b.ID, 9, api.ChildOptions{})), errdefs.NotFound)
}
