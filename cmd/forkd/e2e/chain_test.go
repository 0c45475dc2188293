package e2e

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
)

func (d *daemon) info(t testing.TB, tag string) api.SnapshotDetail {
	detail, err := d.SnapshotInfo(within(t), tag)
	require.NoError(t, err)
	return detail
}

func (d *daemon) tags(t testing.TB, labels ...string) (tags []string) {
	snapshots, err := d.Snapshots(within(t), labels...)
	require.NoError(t, err)
	for _, snapshot := range snapshots {
		tags = append(tags, snapshot.Tag)
	}
	return tags
}

func TestChains(t *testing.T) {
	testenv.NotInLab(t)
	d, ctx := newDaemon(t), within(t)
	source, whole := d.founder(t), ""
	for _, tag := range []string{"a", "b", "c"} {
		whole += tag
		source.live(t, tag, whole)
		branch := source.branchWith(t, api.BranchRequest{Tag: tag, Labels: map[string]string{"set": "chain"}})
		require.Equal(t, []any{"ready", true, source.ID}, []any{branch.Status, branch.Bootable, branch.BranchedFrom})
		require.Less(t, *branch.DiffPhysicalBytes, int64(32<<20))
	}

	t.Run("a branch can be finished in the background", func(t *testing.T) {
		response, reply := d.request(t, d.token(), "POST /v1/sandboxes/"+source.ID+"/branch", strings.NewReader(`{"tag":"later","mode":"live","wait":false}`))
		require.Equal(t, 202, response.StatusCode, reply)
		require.Contains(t, reply, `"writing"`)
		source.live(t, "d", "abcd")
		eventually(t, "it is ready", func() bool { _, err := d.SnapshotInfo(ctx, "later"); return err == nil })
		child := d.childOf(t, "later")
		child.live(t, "", "abc")
		child.kill(t)
	})
	t.Run("a full branch and a compacted one stand alone", func(t *testing.T) {
		testenv.SlowInLab(t)
		source.branchWith(t, api.BranchRequest{Tag: "full", Mode: api.ModeFull})
		_, err := d.Compact(ctx, "b", "compacted")
		require.NoError(t, err)
		for tag, whole := range map[string]string{"full": "abcd", "compacted": "ab"} {
			require.Equal(t, []any{0, []string{}}, []any{d.info(t, tag).ChainDepth, d.info(t, tag).Ancestors})
			child := d.childOf(t, tag)
			child.live(t, "", whole)
			child.kill(t)
			require.NoError(t, d.DeleteSnapshot(ctx, tag, client.DeleteOptions{}))
		}
		child := source.fork(t, 1)[0]
		child.live(t, "", "abcd")
		child.kill(t)
	})
	t.Run("deleting breaks nothing, and the space returns in the end", func(t *testing.T) {
		child := d.childOf(t, "b")
		require.NoError(t, d.DeleteSnapshot(ctx, "a", client.DeleteOptions{Force: true}))
		require.Equal(t, []string{"b", "c"}, d.tags(t, "set=chain"))
		require.Equal(t, []string{"python", "b"}, d.info(t, "c").Ancestors)
		grandchild := d.childOf(t, "c")
		deleted, err := d.DeleteSnapshots(ctx, client.DeleteOptions{Cascade: true}, "set=chain")
		require.NoError(t, err)
		require.Equal(t, []string{"b", "c", "later"}, deleted)
		for b, whole := range map[*box]string{&child: "ab", &grandchild: "abc", &source: "abcd"} {
			b.live(t, "", whole)
			b.kill(t)
		}
		require.Len(t, entries(t, d.dir+"/layers"), 1)
		require.Len(t, entries(t, d.dir+"/snapshots"), 1)
	})
}

func TestLongChainsAreCompactedInTheBackground(t *testing.T) {
	testenv.Slow(t)
	d := newDaemon(t, "FORKD_COMPACT_DEPTH=2")
	source, whole := d.founder(t), ""
	var tags []string
	for range 1 + rounds(6) {
		whole += "x"
		source.live(t, "x", whole)
		tags = append(tags, source.branch(t))
	}
	eventually(t, "all are short", func() bool {
		return !slices.ContainsFunc(tags, func(tag string) bool { return d.info(t, tag).ChainDepth > 2 })
	})
	last := tags[len(tags)-1]
	require.Len(t, d.info(t, last).Ancestors, len(tags))
	d.childOf(t, last).live(t, "", whole)
	d.childOf(t, tags[2]).live(t, "", "xxx")
	source.live(t, "y", whole+"y")
}

func TestBuildingOnASnapshot(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	build := func(request api.SnapshotRequest) box {
		_, err := shared.CreateSnapshot(within(t), request)
		require.NoError(t, err)
		shared.ownSnapshot(t, request.Tag)
		return shared.childOf(t, request.Tag)
	}
	layered := build(api.SnapshotRequest{Tag: "layered", From: "python", Run: []string{"echo $WORD >/srv/made"}, Warm: "warm = 1", Env: map[string]string{"WORD": "made"}})
	require.Equal(t, `(1, 'made\n')`, layered.eval(t, "warm, open('/srv/made').read()"))
	require.Equal(t, []any{2, "python"}, []any{shared.info(t, "layered").ChainDepth, shared.info(t, "layered").ParentTag})

	t.Run("with other sizes its disk is booted", func(t *testing.T) {
		testenv.Slow(t)
		larger := build(api.SnapshotRequest{Tag: "larger", From: "layered", MemoryMiB: new(int64(1024)), DiskMiB: new(int64(40 << 10))})
		require.Equal(t, "made made 40G", larger.sh(t, "echo $(cat /srv/made) $WORD $(df -BG --output=size / | tail -1)"))
		require.Less(t, shared.info(t, "larger").DiskPhysicalBytes, int64(64<<20), "the new room is not written out")
		require.Contains(t, larger.sh(t, "cat /proc/fs/ext4/*/options"), "noinit_itable")
		require.Equal(t, "(True, True)", larger.eval(t, "import os; 'warm' in globals(), os.sysconf('SC_PHYS_PAGES') * 4096 > 900 * 2**20"))
	})
}

func TestPackRunsFromAnotherDataDirectory(t *testing.T) {
	testenv.NotInLab(t)
	testenv.WithoutRaceDetector(t)
	d := newDaemon(t)
	source := d.founder(t)
	source.live(t, "a", "a")
	source.fork(t, 1) // an unnamed layer in the chain
	source.live(t, "b", "ab")
	tag := source.branch(t)
	stream, err := d.Pack(within(t), tag)
	require.NoError(t, err)
	defer stream.Close()

	// A directory with nothing in it, not even a kernel, and another storage backend.
	other := newDir(t, "FORKD_STORAGE=files")
	require.NoError(t, os.RemoveAll(other.dir))
	require.NoError(t, other.serve())
	unpacked, err := other.Unpack(within(t), stream, client.UnpackOptions{})
	require.NoError(t, err)
	require.Equal(t, tag, unpacked.Tag)
	child := other.childOf(t, tag)
	child.live(t, "c", "abc")
	require.Contains(t, child.sh(t, "git --version"), "git version") // from the image, which no parent has read
}
