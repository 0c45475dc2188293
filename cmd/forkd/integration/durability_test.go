package integration

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

func warningOf(t *testing.T, d *daemon, tag string) string {
	snapshots, err := d.Snapshots(t.Context())
	require.NoError(t, err)
	return snapshots[slices.IndexFunc(snapshots, func(s api.Snapshot) bool { return s.Tag == tag })].Warning
}

// The stand-in's files reach its disk only with a sync, so each of these would notice one that is missing.
func TestDurability(t *testing.T) {
	cold := api.ChildOptions{Cold: true}
	runEach(t, map[string]func(*testing.T, *daemon){
		"files do not depend on saved memory": func(t *testing.T, d *daemon) {
			ctx, b := t.Context(), d.Start()
			b.Sh("echo one >/note")
			branch := b.Branch("branch")
			require.NoError(t, d.Files(b.ID, "").Write(ctx, "/note", 0, strings.NewReader("two")))
			b.Update(api.SandboxPatch{Checkpoints: new(api.Checkpoints(4))})
			b.Sh("echo six >/note")
			checkpoint := text(history(t, d, b)[1].Checkpoint)
			assert.Empty(t, b.Pause().Warning+branch.Warning)
			d.Shutdown()
			d.Hypervisor.Cpu = "another"
			d.StartDaemon()

			err := failure(d.Ping(ctx, b.ID))
			require.ErrorIs(t, err, errdefs.Conflict)
			require.ErrorContains(t, err, "another")
			require.Equal(t, "paused", b.State())
			require.ErrorContains(t, failure(d.Spawn(ctx, api.SpawnRequest{SnapshotTag: "branch"})), "another")
			assert.Equal(t, "one", d.StartFrom("branch", cold).Sh("cat /note"))
			assert.Equal(t, "two", d.StartFrom(checkpoint, cold).Sh("cat /note"))
			assert.Empty(t, b.Restart().Warning)
			assert.Equal(t, "six", b.Sh("cat /note"))
		},
		"a guest that does not flush is saved with a warning": func(t *testing.T, d *daemon) {
			b := d.Start()
			b.Sh("echo kept >/note")
			b.VM().SetHung(true)
			assert.Contains(t, b.Pause().Warning, "may be behind")
			assert.Contains(t, b.Branch("unflushed").Warning, "may be behind")
			assert.Contains(t, warningOf(t, d, "unflushed"), "may be behind")
		},
		"files are fetched from memory that was not flushed": func(t *testing.T, d *daemon) {
			b := d.Start()
			b.Sh("echo kept >/note")
			b.VM().SetHung(true)
			b.Branch("unflushed")
			booted := d.StartFrom("unflushed", cold)
			built, err := d.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: "smaller", From: "unflushed", MemoryMiB: new(int64(384))})
			require.NoError(t, err)
			assert.Empty(t, booted.Warning+built.Warning)
			assert.Equal(t, []string{"kept", "kept"}, []string{booted.Sh("cat /note"), d.StartFrom("smaller").Sh("cat /note")})
		},
	})
}
