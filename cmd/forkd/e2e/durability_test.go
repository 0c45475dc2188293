package e2e

import (
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/testenv"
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
	b := shared.writesLate(t)
	b.note(t, "one")
	branch := b.branchWith(t, api.BranchRequest{})
	require.Empty(t, branch.Warning)
	b.note(t, "two")
	shared.boot(t, branch.Tag).requireNote(t, "one")
}

func TestFilesAreFetchedFromMemoryThatWasNotFlushed(t *testing.T) {
	testenv.Slow(t)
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

	cold := d.boot(t, "unflushed")
	require.Empty(t, cold.Warning)
	cold.requireNote(t, "one")
}

func TestASandboxWhoseAgentWasStoppedCanBeChangedKilledAndRestarted(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	b := shared.one(t)
	b.sh(t, "echo kept >/srv/synced; sync; (sleep 1; kill -STOP $PPID; echo the agent has stopped >/dev/console) &")
	eventually(t, "the agent has stopped", func() bool {
		return strings.Contains(fsutil.Text(instanceOf(*b.Pid)+"/vmm.log"), "the agent has stopped")
	})
	require.Contains(t, b.do(t, shared.Pause).Warning, "may be behind")
	tag := b.branch(t)
	require.Contains(t, b.do(t, shared.Restart).Warning, "may be behind")
	require.Equal(t, "kept", b.sh(t, "cat /srv/synced"))

	// A rollback waits a minute for the stopped agent. Its error shows whether the kill had to wait that out.
	before, rolledBack := len(shared.vmms()), make(chan error, 1)
	go func() {
		_, err := shared.Rollback(within(t), b.ID, tag)
		rolledBack <- err
	}()
	eventually(t, "its next VM has started", func() bool { return len(shared.vmms()) > before })
	_, err := shared.Update(within(t), b.ID, api.SandboxPatch{Network: &api.Network{Allow: []string{}}})
	require.NoError(t, err)
	b.kill(t)
	require.ErrorContains(t, <-rolledBack, "it was killed")
}
