package integration

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/guesttest"
)

func info(t *testing.T, c *caller, tag string) api.SnapshotDetail {
	detail, err := c.SnapshotInfo(t.Context(), tag)
	require.NoError(t, err)
	return detail
}

func pack(t *testing.T, c *caller, tag string) []byte {
	stream, err := c.Pack(t.Context(), tag)
	require.NoError(t, err)
	packed, err := io.ReadAll(stream)
	require.NoError(t, errors.Join(err, stream.Close()))
	return packed
}

// chain branches a sandbox as a, b and c.
func chain(t *testing.T, d *daemon) box {
	source, whole := founder(d.Caller), ""
	for _, tag := range []string{"a", "b", "c"} {
		whole += tag
		live(t, source, tag, whole)
		branch, err := d.Branch(t.Context(), source.ID, api.BranchRequest{Tag: tag, Labels: map[string]string{"set": "chain"}})
		require.NoError(t, err)
		require.Equal(t, []any{"ready", true, source.ID}, []any{branch.Status, branch.Bootable, branch.BranchedFrom})
	}
	return source
}

func TestChains(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"info gives a snapshot's place": func(t *testing.T, d *daemon) {
			assert.Equal(t, 3, chain(t, d).Info().BranchCount)
			b := info(t, d.Caller, "b")
			assert.Equal(t, []any{2, "a", []string{base, "a"}, []string{"c"}}, []any{b.ChainDepth, b.ParentTag, b.Ancestors, b.Dependents})
			assert.Len(t, b.ParentContentHash, 64)
		},
		"a branch can be finished in the background": func(t *testing.T, d *daemon) {
			source, slow := chain(t, d), d.Block("Storage.PersistLayers")
			reply := send(d.Caller, "POST /v1/sandboxes/"+source.ID+"/branch", `{"tag":"later","mode":"live","wait":false}`)
			require.Equal(t, 202, reply.Status, reply.Body)
			assert.Contains(t, reply.Body, `"writing"`)
			live(t, source, "d", "abcd")
			slow.Clear()
			advance(time.Second)
			live(t, d.StartFrom("later"), "", "abc")
		},
		"a full branch and a compacted one stand alone": func(t *testing.T, d *daemon) {
			source := chain(t, d)
			require.NoError(t, failure(d.Branch(t.Context(), source.ID, api.BranchRequest{Tag: "full", Mode: api.ModeFull})))
			require.NoError(t, failure(d.Compact(t.Context(), "b", "compacted")))
			for tag, whole := range map[string]string{"full": "abc", "compacted": "ab"} {
				detail := info(t, d.Caller, tag)
				assert.Equal(t, []any{0, []string{}}, []any{detail.ChainDepth, detail.Ancestors})
				live(t, d.StartFrom(tag), "", whole)
				require.NoError(t, d.DeleteSnapshot(t.Context(), tag, client.DeleteOptions{}))
			}
			live(t, source.Fork(), "", "abc")
		},
		"mistakes": func(t *testing.T, d *daemon) {
			source := chain(t, d)
			source.Branch("later")
			branch := "POST /v1/sandboxes/" + source.ID + "/branch"
			assertRefusals(t, d.Caller, []refusal{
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
			}...)
			live(t, source, "", "abc")
		},
		"deleting breaks nothing, and the space returns in the end": func(t *testing.T, d *daemon) {
			source := chain(t, d)
			source.Branch("later")
			child := d.StartFrom("b")
			require.NoError(t, d.DeleteSnapshot(t.Context(), "a", client.DeleteOptions{Force: true}))
			assert.Equal(t, []string{"b", "c"}, tags(t, d.Caller, "set=chain"))
			assert.Equal(t, []string{base, "b"}, info(t, d.Caller, "c").Ancestors)
			grandchild := d.StartFrom("c")
			deleted, err := d.DeleteSnapshots(t.Context(), client.DeleteOptions{Cascade: true}, "set=chain")
			require.NoError(t, err)
			assert.ElementsMatch(t, []string{"b", "c", "later"}, deleted)
			for b, whole := range map[*box]string{&child: "ab", &grandchild: "abc", &source: "abc"} {
				b.Pause()
				live(t, *b, "", whole)
				b.Kill()
			}
			requireOnlyBase(t, d)
		},
	})
}

func TestLongChainsAreCompactedInTheBackground(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		source := founder(d.Caller)
		for i := range 7 {
			live(t, source, "x", strings.Repeat("x", i+1))
			source.Branch(fmt.Sprint("step", i))
		}
		advance(time.Minute)
		for i := range 7 {
			detail := info(t, d.Caller, fmt.Sprint("step", i))
			assert.LessOrEqual(t, detail.ChainDepth, 2)
			assert.Len(t, detail.Ancestors, i+1)
			live(t, d.StartFrom(detail.Tag), "", strings.Repeat("x", i+1))
		}
		live(t, source.Fork(), "y", "xxxxxxxy")
	}, daemontest.WithConfig(func(c *config.Config) { c.CompactDepth = 2 }))
}

func TestABadPackIsRefusedAndLeavesNothing(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		chain(t, d)
		packed, other := pack(t, d.Caller, "c"), daemontest.New(t)
		unpack := func(data []byte) error {
			return failure(other.Unpack(t.Context(), bytes.NewReader(data), client.UnpackOptions{}))
		}
		for cause, damaged := range map[string][]byte{"truncated": packed[:len(packed)-40], "zstd": []byte("no pack at all")} {
			err := unpack(damaged)
			require.ErrorIs(t, err, errdefs.Invalid)
			require.ErrorContains(t, err, cause)
			requireOnlyBase(t, other)
		}
		require.NoError(t, unpack(packed))
		live(t, other.StartFrom("c"), "d", "abcd")
		require.ErrorContains(t, unpack(packed), "already exists")
	})
}

func TestBuilds(t *testing.T) {
	layered := api.SnapshotRequest{Tag: "layered", From: base, Run: []string{"echo $WORD >/made"}, Warm: "warm = 1", Env: map[string]string{"WORD": "made"}}
	runEach(t, map[string]func(*testing.T, *daemon){
		"one on a snapshot adds layers, and with other sizes boots its disk": func(t *testing.T, d *daemon) {
			require.NoError(t, failure(d.CreateSnapshot(t.Context(), layered)))
			detail := info(t, d.Caller, "layered")
			assert.Equal(t, []any{2, base, 0}, []any{detail.ChainDepth, detail.ParentTag, d.Calls("Hypervisor.Boot")})
			require.NoError(t, failure(d.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: "larger", From: "layered", MemoryMiB: new(int64(1024))})))
			for tag, memory := range map[string]int64{"layered": 512, "larger": 1024} {
				b := d.StartFrom(tag)
				assert.Equal(t, []any{"made\nmade", "1", memory}, []any{b.Sh("cat /made; echo $WORD"), b.Eval("warm"), b.VM().Machine.GetMemoryMib()})
			}
		},
		"one that fails names its step and leaves nothing": func(t *testing.T, d *daemon) {
			_, err := d.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: "broken", From: base, Run: []string{"echo last words; exit 3"}})
			require.ErrorIs(t, err, errdefs.Invalid)
			require.ErrorContains(t, err, "status 3:\nlast words")
			requireOnlyBase(t, d)
		},
		"only the steps that changed are done again": func(t *testing.T, d *daemon) {
			var done []string
			d.Commands["step"] = func(c *guesttest.Call) int {
				done = append(done, c.Arg(0))
				return 0
			}
			for _, last := range []string{"step b", "step b", "step c"} {
				require.NoError(t, failure(d.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: "app", From: base, Run: []string{"step a", last}, Reuse: true})))
			}
			assert.Equal(t, []string{"a", "b", "c"}, done)
		},
	})
}
