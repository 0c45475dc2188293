package e2e

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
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
	testenv.SlowInLab(t)
	d, ctx := newDaemon(t), within(t)
	source, whole := d.founder(t), ""
	for _, tag := range []string{"a", "b", "c"} {
		whole += tag
		source.live(t, tag, whole)
		branch := source.branchWith(t, api.BranchRequest{Tag: tag, Labels: map[string]string{"set": "chain"}})
		require.Equal(t, []any{"ready", true, source.ID}, []any{branch.Status, branch.Bootable, branch.BranchedFrom})
		require.Less(t, *branch.DiffPhysicalBytes, int64(32<<20))
	}

	t.Run("info gives a snapshot's place", func(t *testing.T) {
		b := d.info(t, "b")
		require.Equal(t, []any{2, "a", []string{"python", "a"}, []string{"c"}}, []any{b.ChainDepth, b.ParentTag, b.Ancestors, b.Dependents})
		require.Len(t, b.ParentContentHash, 64)
		require.Equal(t, 3, source.refresh(t).BranchCount)
	})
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
	t.Run("mistakes", func(t *testing.T) {
		branch := "POST /v1/sandboxes/" + source.ID + "/branch"
		d.requireRefusals(t, []refusal{
			{branch, `{"tag":"a"}`, 409, "snapshot a already exists"},
			{branch, `{"tag":"../a"}`, 400, "tag"},
			{branch, `{"mode":"fast"}`, 400, "mode"},
			{branch, `{"mode":"diff","live":true}`, 400, "only one"},
			{branch, `{"parent_tag":"a"}`, 400, "parent_tag"},
			{"POST /v1/sandboxes/" + source.ID + "/fork", `{"n":0}`, 400, "from 1 to"},
			{"POST /v1/sandboxes/absent/fork", ``, 404, "sandbox absent"},
			{"PATCH /v1/sandboxes/" + source.ID, `{"ttl":1}`, 400, `unknown field "ttl"`},
			{"POST /v1/snapshots/a/compact", `{"to":"a"}`, 400, "another tag"},
			{"POST /v1/snapshots/a/compact", `{"to":"b"}`, 409, "already exists"},
			{"POST /v1/snapshots/absent/compact", `{"to":"new"}`, 404, "snapshot absent"},
			{"POST /v1/snapshots", `{"tag":"new","from":"a","disk_mib":100}`, 400, "cannot shrink"},
			{"DELETE /v1/snapshots/a", ``, 409, "descendants b, c"},
			{"DELETE /v1/snapshots?label=set=chain", ``, 409, "descendants later"},
			{"DELETE /v1/snapshots", ``, 400, "label is required"},
		})
		source.live(t, "", "abcd")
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
	testenv.RequireVMs(t)
	testenv.Slow(t)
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
	testenv.SlowInLab(t)
	testenv.WithoutRaceDetector(t)
	d := newDaemon(t)
	source := d.founder(t)
	source.live(t, "a", "a")
	source.fork(t, 1) // an unnamed layer in the chain
	source.live(t, "b", "ab")
	tag := source.branch(t)
	stream, err := d.Pack(within(t), tag)
	require.NoError(t, err)
	pack, err := io.ReadAll(stream)
	require.NoError(t, errors.Join(err, stream.Close()))

	// A directory with nothing in it, not even a kernel, and another storage backend.
	other := newDir(t, "FORKD_STORAGE=files")
	require.NoError(t, os.RemoveAll(other.dir))
	require.NoError(t, other.serve())
	refuse := func(damaged []byte, cause string) {
		_, err := other.Unpack(within(t), bytes.NewReader(damaged), client.UnpackOptions{})
		require.ErrorIs(t, err, errdefs.Invalid)
		require.ErrorContains(t, err, cause)
		left, _ := filepath.Glob(other.dir + "/*/*-*")
		require.Empty(t, left)
	}
	refuse(pack[:len(pack)/8], "truncated")
	refuse([]byte("no pack at all"), "zstd")
	unpacked, err := other.Unpack(within(t), bytes.NewReader(pack), client.UnpackOptions{})
	require.NoError(t, err)
	require.Equal(t, tag, unpacked.Tag)
	child := other.childOf(t, tag)
	child.live(t, "c", "abc")
	require.Contains(t, child.sh(t, "git --version"), "git version") // from the image, which no parent has read
	_, err = other.Unpack(within(t), bytes.NewReader(pack[:1<<20]), client.UnpackOptions{})
	require.ErrorContains(t, err, "already exists")
}
