package integration

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
)

// assertTurns checks that a sandbox has one state until a time is up, and another from then on.
func assertTurns(t *testing.T, b box, from string, after time.Duration, to string) {
	t.Helper()
	advance(after - time.Second)
	require.Equal(t, from, b.State(), "a second before")
	advance(2 * time.Second)
	require.Equal(t, to, b.State(), "a second after")
}

func TestTimeToLive(t *testing.T) {
	minute := api.ChildOptions{TTLSecs: new(60.0)}
	runEach(t, map[string]func(*testing.T, *daemon){
		"it ends a sandbox that is busy": func(t *testing.T, d *daemon) {
			b := d.Start(minute)
			ended := beginScript(t, d.Caller, b, "sleep infinity")
			assertTurns(t, b, "running", time.Minute, gone)
			require.ErrorIs(t, (<-ended).err, errdefs.NotFound)
		},
		"it ends one that is paused or has failed": func(t *testing.T, d *daemon) {
			paused, failed := d.Start(minute), d.Start(minute)
			paused.Pause()
			failed.VM().Kill("a crash")
			assertTurns(t, paused, "paused", time.Minute, gone)
			assert.Equal(t, gone, failed.State())
			requireOnlyBase(t, d)
		},
		"a patch counts from now, and changes only what it names": func(t *testing.T, d *daemon) {
			b := d.Start(api.ChildOptions{TTLSecs: new(60.0), IdlePauseSecs: new(1.0)})
			advance(30 * time.Second)
			updated := b.Update(api.SandboxPatch{Labels: map[string]string{"a": "b"}, TTLSecs: new(3600.0)})
			assert.Equal(t, []any{"paused", 1.0}, []any{updated.State, *updated.IdlePauseSecs})
			assert.InDelta(t, time.Now().Unix()+3600, *updated.ExpiresAtUnix, 1)
			advance(time.Minute)
			updated = b.Update(api.SandboxPatch{TTLSecs: new(0.0)})
			assert.Equal(t, []any{(*float64)(nil), "b"}, []any{updated.ExpiresAtUnix, updated.Labels["a"]})
			advance(2 * time.Hour)
			assert.Equal(t, "paused", b.State())
		},
		"sandboxes and snapshots go when their time is up, across a restart too": func(t *testing.T, d *daemon) {
			brief, longer := d.Start(minute), d.Start(api.ChildOptions{TTLSecs: new(180.0)})
			require.NoError(t, failure(d.Branch(t.Context(), brief.ID, api.BranchRequest{Tag: "brief", TTLSecs: 150})))
			d.Shutdown()
			advance(2 * time.Minute)
			d.StartDaemon()
			advance(0)
			assert.Equal(t, gone, brief.State())
			assert.Contains(t, tags(t, d.Caller), "brief")
			assertTurns(t, longer, "running", time.Minute, gone)
			requireOnlyBase(t, d)
		},
	})
}

func TestIdlePause(t *testing.T) {
	idle := api.ChildOptions{IdlePauseSecs: new(60.0)}
	runEach(t, map[string]func(*testing.T, *daemon){
		"it counts from the end of the last call, each time": func(t *testing.T, d *daemon) {
			b := d.Start(idle)
			assert.Equal(t, "done", b.Sh("sleep 300; echo done"))
			assert.Equal(t, 1, d.Calls("Hypervisor.Load"), "it was paused under the command")
			assertTurns(t, b, "running", time.Minute, "paused")
			assert.Equal(t, "2", b.Eval("1 + 1"))
			assertTurns(t, b, "running", time.Minute, "paused")
		},
		"a process that runs is not idle": func(t *testing.T, d *daemon) {
			b := d.Start(idle)
			require.NoError(t, failure(d.StartProcess(t.Context(), b.ID, api.ProcessRequest{Args: []string{"sleep", "200"}})))
			assertTurns(t, b, "running", 260*time.Second, "paused")
		},
		"a template's server is": func(t *testing.T, d *daemon) {
			require.NoError(t, failure(d.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: "server", From: base, Start: "echo-server 7"})))
			assertTurns(t, d.StartFrom("server", idle), "running", time.Minute, "paused")
		},
		"a guest that says nothing is paused all the same": func(t *testing.T, d *daemon) {
			b := d.Start(idle)
			b.VM().SetHung(true)
			advance(5 * time.Minute)
			assert.Equal(t, "paused", b.State())
		},
		"a pause that fails is tried again": func(t *testing.T, d *daemon) {
			b := founder(d.Caller, idle)
			live(t, b, "a", "a")
			full := d.Fail("Storage.AddLayer")
			advance(2 * time.Minute)
			require.True(t, b.VM().Running())
			full.Clear()
			advance(time.Minute)
			require.Equal(t, "paused", b.State())
			live(t, b, "b", "ab")
		},
	})
}

func TestLeases(t *testing.T) {
	leased := api.ChildOptions{LeaseSecs: new(60.0)}
	runEach(t, map[string]func(*testing.T, *daemon){
		"one that lapses pauses its sandbox, which goes after the grace, unlike its fork": func(t *testing.T, d *daemon) {
			b := d.Start(leased)
			child := b.Fork()
			assertTurns(t, b, "running", time.Minute, "paused")
			assert.Equal(t, "its lease was not renewed", text(b.Info().Reason))
			assert.InDelta(t, time.Now().Unix()-1, *b.Info().AbandonedAtUnix, 1)
			d.RestartDaemon()
			assertTurns(t, b, "paused", 10*time.Minute-time.Second, gone)
			assert.Equal(t, "running", child.State())
		},
		"a renewal and a call in flight hold it": func(t *testing.T, d *daemon) {
			b := d.Start(leased)
			for range 3 {
				advance(50 * time.Second)
				missing, err := d.Renew(t.Context(), b.ID, "sb-0")
				require.NoError(t, err)
				require.Equal(t, []string{"sb-0"}, missing)
			}
			b.Sh("sleep 300")
			assert.Equal(t, 1, d.Calls("Hypervisor.Load"), "it was paused meanwhile")
			assertTurns(t, b, "running", time.Minute, "paused")
		},
		"a renewal within the grace takes the sandbox back": func(t *testing.T, d *daemon) {
			b := d.Start(leased)
			b.Eval("kept = 1")
			advance(9 * time.Minute)
			require.NoError(t, failure(d.Renew(t.Context(), b.ID)))
			now := b.Info()
			assert.Equal(t, []any{(*float64)(nil), (*string)(nil)}, []any{now.AbandonedAtUnix, now.Reason})
			advance(5 * time.Minute)
			assert.Equal(t, "1", b.Eval("kept"))
		},
		"a patch sets and removes it": func(t *testing.T, d *daemon) {
			freed, bound := d.Start(leased), d.Start()
			freed.Update(api.SandboxPatch{LeaseSecs: new(0.0)})
			bound.Update(api.SandboxPatch{LeaseSecs: new(120.0)})
			assertTurns(t, bound, "running", 2*time.Minute, "paused")
			assert.Equal(t, "running", freed.State())
		},
		"a tentative sandbox has no grace": func(t *testing.T, d *daemon) {
			assertTurns(t, d.Start().Fork(api.ChildOptions{LeaseSecs: new(60.0), Tentative: true}), "running", time.Minute, gone)
		},
	}, daemontest.WithConfig(func(c *config.Config) { c.LeaseGraceSecs = 600 }))
}
