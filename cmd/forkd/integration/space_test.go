package integration

import (
	"bytes"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/engine/enginetest"
	"github.com/forkd/forkd/core/image/oci/ocitest"
)

func diskItem(t *testing.T, d *daemon, name string) api.DiskItem {
	t.Helper()
	usage, err := d.DiskUsage(t.Context())
	require.NoError(t, err)
	at := slices.IndexFunc(usage.Items, func(item api.DiskItem) bool { return item.Name == name })
	require.GreaterOrEqual(t, at, 0, "%s is not among %+v", name, usage.Items)
	return usage.Items[at]
}

func withCheckpoints(c *caller, steps int) box {
	b := c.Start(api.ChildOptions{Checkpoints: new(api.Checkpoints(api.MaxCheckpoints))})
	for range steps {
		b.Sh("true")
	}
	return b
}

func TestDiskSpace(t *testing.T) {
	const noise = 600000
	runEach(t, map[string]func(*testing.T, *daemon){
		"a layer is shared until only one holder is left": func(t *testing.T, d *daemon) {
			b := d.Start()
			b.Sh("noise 600000 >/big")
			b.Branch("big")
			before := diskItem(t, d, "big")
			assert.Less(t, before.OwnBytes, int64(noise))
			assert.Equal(t, "sandbox", diskItem(t, d, b.ID).Kind)
			b.Kill()
			after := diskItem(t, d, "big")
			assert.Greater(t, after.OwnBytes, int64(noise))
			assert.Equal(t, before.OwnBytes+before.SharedBytes, after.OwnBytes+after.SharedBytes)
		},
		"a tenant sees the sizes of its own snapshots": func(t *testing.T, d *daemon) {
			user := d.NewTenant("team", api.Quota{})
			for _, c := range []*caller{user, d.Caller} {
				b := c.Start()
				b.Sh(map[bool]string{true: "noise 600000 >/big", false: "true"}[c == user])
				b.Branch("same")
				b.Kill()
			}
			for c, isBig := range map[*caller]bool{user: true, d.Caller: false} {
				listed, err := c.SnapshotsWithSizes(t.Context())
				require.NoError(t, err)
				same := listed[slices.IndexFunc(listed, func(s api.Snapshot) bool { return s.Tag == "same" })]
				assert.Equal(t, isBig, same.Size.OwnBytes > noise)
			}
		},
		"a full branch says what it has stored": func(t *testing.T, d *daemon) {
			b := d.Start()
			b.Sh("noise 600000 >/big")
			full, err := d.Branch(t.Context(), b.ID, api.BranchRequest{Mode: api.ModeFull})
			require.NoError(t, err)
			assert.Greater(t, *full.StoredBytes, int64(noise))
		},
		"what is left over goes by itself only when the disk runs low": func(t *testing.T, d *daemon) {
			require.NoError(t, failure(d.Upload(t.Context(), bytes.NewReader(ocitest.Tar(t, ocitest.File("big", strings.Repeat("x", noise)))))))
			for _, isLow := range []bool{false, true} {
				d.DiskLow.Store(isLow)
				advance(16 * time.Minute)
				usage, err := d.DiskUsage(t.Context())
				require.NoError(t, err)
				assert.Equal(t, !isLow, usage.FreeableBytes > noise)
			}
		},
		"a prune takes an upload that no build came for, and nothing that is in use": func(t *testing.T, d *daemon) {
			b := founder(d.Caller)
			live(t, b, "a", "a")
			b.Branch("kept")
			b.Pause()
			require.NoError(t, failure(d.Upload(t.Context(), bytes.NewReader(ocitest.Tar(t, ocitest.File("big", strings.Repeat("x", noise)))))))
			prune := func(dryRun bool) int64 {
				pruned, err := d.Prune(t.Context(), api.PruneRequest{DryRun: dryRun})
				require.NoError(t, err)
				return pruned.FreedBytes
			}
			assert.Less(t, prune(false), int64(noise), "its build may still come")
			advance(11 * time.Minute)
			foreseen := prune(true)
			assert.Greater(t, foreseen, int64(noise))
			assert.Equal(t, []int64{foreseen, 0}, []int64{prune(false), prune(false)})
			live(t, b, "b", "ab")
			live(t, d.StartFrom("kept"), "c", "ac")
			b.Restart()
		},
	})
}

func TestErasingInTheBackground(t *testing.T) {
	const steps = 20
	runEach(t, map[string]func(*testing.T, *daemon){
		"a kill does not wait for its checkpoints": func(t *testing.T, d *daemon) {
			b := withCheckpoints(d.Caller, steps)
			blocked := d.Block("Storage.RemoveLayer")
			b.Kill()
			<-blocked.Reached
			assert.Equal(t, []string{base}, tags(t, d.Caller))
			blocked.Clear()
			requireOnlyBase(t, d)
		},
		"the next daemon finishes what this one could not": func(t *testing.T, d *daemon) {
			b := withCheckpoints(d.Caller, steps)
			failing := d.Fail("Storage.RemoveLayer")
			b.Kill()
			<-failing.Reached
			d.Shutdown()
			require.Greater(t, d.Holdings().Layers, steps)
			failing.Clear()
			d.StartDaemon()
			requireOnlyBase(t, d)
		},
	})
}

func TestCompactionNeverRaisesATenantsUsage(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		user := d.NewTenant("team", api.Quota{})
		b := user.Start()
		b.Sh("noise 600000 >/big")
		b.Branch("a")
		b.Branch("b")
		held := d.Inject(enginetest.Fault{Method: "Storage.AddLayer", Skip: 1, Block: true})
		b.Branch("c")
		<-held.Reached
		advance(2 * time.Second) // until its disk has been measured
		before := usage(t, user).DiskBytes
		held.Clear()
		advance(time.Second)
		info, err := user.SnapshotInfo(t.Context(), "c")
		require.NoError(t, err)
		require.Equal(t, 1, info.ChainDepth)
		assert.Equal(t, before, usage(t, user).DiskBytes)

		b.Kill()
		for _, tag := range []string{"a", "b"} {
			require.NoError(t, user.DeleteSnapshot(t.Context(), tag, client.DeleteOptions{Force: true}))
		}
		left := usage(t, user).DiskBytes
		assert.True(t, 600000 < left && left <= before, "the merged layer is charged once its sources are gone: %d of %d", left, before)
	}, daemontest.WithConfig(func(c *config.Config) { c.CompactDepth = 2 }))
}

func TestCommandLineDiskSpace(t *testing.T) {
	t.Parallel()
	c := newTerminal(t)
	id := c.ok("fork", "--preemptible")
	assert.True(t, c.Box(id).Preemptible)
	assert.NotContains(t, c.ok("ls"), "REASON")
	c.ok("pause", id)
	assert.Contains(t, c.ok("ls"), "it was asked to pause")
	assert.Regexp(t, `SIZE +SHARED`, c.ok("images"))
	assert.Regexp(t, `sandbox +`+id+`(?s:.*)in all, of which`, c.ok("df"))
	assert.Positive(t, printedJSON[api.DiskUsage](c, "df").TotalBytes)
	assert.Contains(t, c.ok("prune", "--dry-run"), "would free")
	c.exitsWith(1, "s3://", "gc", "/some/directory")
}
