package integration

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/engine/enginetest"
	"github.com/forkd/forkd/core/errdefs"
)

func TestSpawn(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"children are machines of their own, and share no write": func(t *testing.T, d *daemon) {
			children, seen := d.Boxes(spawn(t, d.Caller, api.ChildOptions{N: new(30)})), map[string]bool{}
			for i, child := range children {
				child.Sh("hostname >/mine")
				child.Eval(fmt.Sprint("mine = ", i))
			}
			for i, child := range children {
				assert.Equal(t, []string{child.ID, fmt.Sprint(i)}, []string{child.Sh("cat /mine"), child.Eval("mine")})
				identity := child.VM().Identity()
				seen[identity.MachineID], seen[string(identity.Entropy)] = true, true
			}
			assert.Len(t, seen, 2*len(children))
			assert.Contains(t, d.Start().Eval("mine"), "NameError")
			assert.Zero(t, d.Calls("Hypervisor.Boot"))
		},
		"a link opens only once its guest is a machine of its own": func(t *testing.T, d *daemon) {
			binding := d.Block("Network.Bind")
			spawned := begin(func() ([]api.Sandbox, error) { return spawn(t, d.Caller, api.ChildOptions{}) })
			vm := d.VMs()[0]
			assert.Nil(t, vm.Egress())
			assert.Regexp(t, "^sb-", vm.Identity().Hostname)
			binding.Clear()
			require.NoError(t, (<-spawned).err)
			assert.NotNil(t, vm.Egress())
		},
		"a cold child has the disk, and its template's memory made again": func(t *testing.T, d *daemon) {
			require.NoError(t, failure(d.CreateSnapshot(t.Context(), api.SnapshotRequest{
				Tag: "app", From: base, Run: []string{"echo built >/made"}, Warm: "warm = 1", Start: "echo-server 7",
			})))
			source := d.StartFrom("app")
			source.Eval("warm += 1")
			source.Sh("echo not synced >>/made")
			source.Branch("saved")
			cold := d.StartFrom("saved", api.ChildOptions{Cold: true})
			assert.True(t, cold.VM().Booted)
			assert.Equal(t, []any{"built\nnot synced", "1", 1}, []any{cold.Sh("cat /made"), cold.Eval("warm"), cold.VM().Jobs()})
		},
		"a caller that hangs up during a slow start is left no child": func(t *testing.T, d *daemon) {
			d.Inject(enginetest.Fault{Method: "Hypervisor.Load", Delay: time.Minute})
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			require.Error(t, failure(d.Spawn(ctx, api.SpawnRequest{SnapshotTag: base})))
			advance(time.Minute)
			assert.Empty(t, listed(t, d.Caller))
			requireOnlyBase(t, d)
		},
	})
}

func TestFork(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"each generation goes its own way, and its end harms no descendant": func(t *testing.T, d *daemon) {
			generations, wholes, whole := []box{founder(d.Caller)}, []string{}, ""
			for i := range 20 {
				whole += fmt.Sprint(i, ",")
				live(t, generations[i], fmt.Sprint(i, ","), whole)
				generations, wholes = append(generations, generations[i].Fork()), append(wholes, whole)
				require.Equal(t, generations[i].ID, text(generations[i+1].ForkedFrom))
			}
			for i, whole := range append(wholes, whole) {
				live(t, generations[i], "end", whole+"end")
				generations[i].Kill()
			}
			requireOnlyBase(t, d)
		},
		"settings are inherited unless they are given": func(t *testing.T, d *daemon) {
			source := d.Start(api.ChildOptions{
				Env: map[string]string{"A": "source", "B": "source"}, Labels: map[string]string{"from": "source"},
				IdlePauseSecs: new(3600.0), LeaseSecs: new(3600.0), DiskIOPS: new(int64(5000)), Network: &api.Network{Deny: []string{"a.test"}},
			})
			plain, changed := source.Fork(), source.Fork(api.ChildOptions{Env: map[string]string{"B": "fork"}, Labels: map[string]string{}})
			assert.Equal(t, []any{source.Labels, source.IdlePauseSecs, source.Network}, []any{plain.Labels, plain.IdlePauseSecs, plain.Network})
			assert.Nil(t, plain.LeaseSecs)
			assert.Equal(t, []string{"a.test"}, plain.VM().Egress().GetPolicy().GetDeny())
			assert.EqualValues(t, 5000, plain.VM().Launch.GetRates().GetDiskOperations())
			assert.Empty(t, changed.Labels)
			assert.Equal(t, "source fork\n"+changed.ID, changed.Sh("echo $A $B; hostname"))
		},
		"a command in flight runs on in the child, and answers from the source": func(t *testing.T, d *daemon) {
			source := d.Start()
			ended := beginScript(t, d.Caller, source, "echo before; await /go; hostname >/who; cat /who")
			child := source.Fork()
			assert.Equal(t, child.ID, child.Sh("touch /go; await /who; cat /who"))
			source.Sh("touch /go")
			assert.Equal(t, "before\n"+source.ID+"\n", (<-ended).value.Stdout)
		},
	})
}

func TestPause(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"it has no VM, any call wakes it, and repeating that loses nothing": func(t *testing.T, d *daemon) {
			b := founder(d.Caller, api.ChildOptions{Labels: map[string]string{"kept": "yes"}})
			for round := range 10 {
				b.Pause()
				paused := b.Pause()
				require.Equal(t, []any{"paused", (*int)(nil)}, []any{paused.State, paused.Pid})
				require.Equal(t, enginetest.Holdings{Layers: d.Holdings().Layers}, d.Holdings())
				live(t, b, "p", strings.Repeat("p", round+1))
			}
			now := b.Resume()
			assert.Equal(t, []any{"running", b.Labels, uint64(0)}, []any{now.State, now.Labels, now.Epoch})
		},
		"it can be forked and branched in its sleep, and outlasts the daemon and the host": func(t *testing.T, d *daemon) {
			b := founder(d.Caller)
			live(t, b, "a", "a")
			b.Pause()
			d.Shutdown()
			d.PowerOff()
			d.StartDaemon()
			child := b.Fork()
			b.Branch("saved")
			require.Equal(t, "paused", b.State())
			b.Kill()
			named := d.StartFrom("saved")
			live(t, child, "c", "ac")
			live(t, named, "n", "an")
			child.Kill()
			named.Kill()
			require.NoError(t, d.DeleteSnapshot(t.Context(), "saved", client.DeleteOptions{}))
			requireOnlyBase(t, d)
		},
		"a call in flight waits, and goes on in the woken guest": func(t *testing.T, d *daemon) {
			b := d.Start()
			ended := beginScript(t, d.Caller, b, "echo before; sleep 5; echo after")
			b.Pause()
			advance(time.Hour)
			require.Empty(t, ended)
			b.Resume()
			assert.Equal(t, "before\nafter\n", (<-ended).value.Stdout)
		},
		"killing it ends the calls that waited": func(t *testing.T, d *daemon) {
			b := d.Start()
			ended := beginScript(t, d.Caller, b, "sleep infinity")
			b.Pause()
			b.Kill()
			require.ErrorIs(t, (<-ended).err, errdefs.NotFound)
		},
		"many calls at once wake it once": func(t *testing.T, d *daemon) {
			b := d.Start()
			b.Pause()
			var calls errgroup.Group
			for range 8 {
				calls.Go(func() error { return failure(d.Ping(t.Context(), b.ID)) })
			}
			require.NoError(t, calls.Wait())
			assert.Equal(t, 2, d.Calls("Hypervisor.Load"))
		},
	})
}

func TestRollbackKeepsTheSandboxAndReplacesItsGuest(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		b := founder(d.Caller, api.ChildOptions{Labels: map[string]string{"kept": "yes"}, Env: map[string]string{"OWN": "kept"}, TTLSecs: new(3600.0)})
		live(t, b, "a", "a")
		b.Branch("saved")
		machine := b.VM().Identity().MachineID
		for round := range 8 {
			live(t, b, "b", "ab")
			if round%2 == 1 {
				b.Pause()
			}
			after := b.Rollback("saved")
			require.Equal(t, []any{b.ID, b.Labels, b.ExpiresAtUnix, "running", uint64(round + 1)}, []any{after.ID, after.Labels, after.ExpiresAtUnix, after.State, after.Epoch})
		}
		require.ErrorIs(t, failure(d.Rollback(t.Context(), b.ID, "absent")), errdefs.NotFound)
		live(t, b, "c", "ac")

		ended := beginScript(t, d.Caller, b, "sleep infinity")
		b.Rollback(base)
		require.ErrorIs(t, (<-ended).err, errdefs.RolledBack)
		assert.Equal(t, b.ID+"\nkept", b.Sh("test -e /lineage || hostname; echo $OWN"))
		assert.Equal(t, machine, b.VM().Identity().MachineID)
		assert.Len(t, d.VMs(), 1)
	})
}

func TestRestartBootsFromTheDisk(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		b := d.Start()
		b.Sh("echo before a branch >/notes")
		b.Eval("memory = 1")
		b.Branch("saved")
		b.Sh("echo not synced >>/notes")
		b.Pause()
		require.Equal(t, uint64(1), b.Restart().Epoch)
		assert.Equal(t, "before a branch\nnot synced\n"+b.ID, b.Sh("cat /notes; hostname"))
		assert.Contains(t, b.Eval("memory"), "NameError")

		// What booted can be forked like any other, and survives its own failure.
		b.Eval("memory = 2")
		b.Sh("echo synced >/notes; sync")
		assert.Equal(t, "2", b.Fork().Eval("memory"))
		b.VM().Kill("ended by SIGKILL")
		advance(0)
		require.ErrorContains(t, failure(d.Fork(t.Context(), b.ID, api.ChildOptions{})), "can be restarted")
		assert.Nil(t, b.Restart().Reason)
		assert.Equal(t, "synced", b.Sh("cat /notes"))
	})
}

func TestKillEndsCallsInFlightAndLeavesNothing(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		b := d.Start()
		ended := beginScript(t, d.Caller, b, "sleep infinity")
		b.Kill()
		require.ErrorIs(t, (<-ended).err, errdefs.NotFound)
		require.ErrorIs(t, d.Kill(t.Context(), b.ID), errdefs.NotFound)
		requireOnlyBase(t, d)
	})
}

func TestANewDaemon(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"adopts a sandbox as it was": func(t *testing.T, d *daemon) {
			b := founder(d.Caller, api.ChildOptions{
				TTLSecs: new(9000.0), IdlePauseSecs: new(8000.0), Labels: map[string]string{"a": "b"}, DiskIOPS: new(int64(5000)),
				Network: &api.Network{Allow: []string{"a.test"}},
			})
			live(t, b, "a", "a")
			b.Branch("first")
			live(t, b, "b", "ab")
			before, vm := b.Info(), b.VM()
			d.Shutdown()
			vm.CloseLink()
			d.StartDaemon()
			advance(0)
			assert.Equal(t, before, b.Info())
			assert.Equal(t, []string{"a.test"}, vm.Egress().GetPolicy().GetAllow())
			live(t, b, "c", "abc")
			live(t, b.Fork(), "d", "abcd")
		},
		"fails one whose VMM ended meanwhile, and keeps its disk": func(t *testing.T, d *daemon) {
			b := d.Start()
			b.Sh("echo kept >/file; sync")
			d.Shutdown()
			d.PowerOff()
			d.StartDaemon()
			require.Equal(t, "failed", b.State())
			b.Restart()
			assert.Equal(t, "kept", b.Sh("cat /file"))
		},
		"follows one that let calls in flight finish": func(t *testing.T, d *daemon) {
			b := d.Start()
			short, long := beginScript(t, d.Caller, b, "sleep 2; echo finished"), beginScript(t, d.Caller, b, "sleep infinity")
			d.Shutdown()
			assert.Equal(t, "finished\n", (<-short).value.Stdout)
			require.ErrorIs(t, (<-long).err, errdefs.Unavailable)
			assert.Len(t, d.VMs(), 1)
		},
		"on a newer VMM remakes a built snapshot, and boots a paused sandbox's files": func(t *testing.T, d *daemon) {
			b := d.Start()
			b.Sh("echo kept >/file")
			b.Pause()
			d.Shutdown()
			d.Hypervisor.StateFormat = "fake-2"
			d.StartDaemon()
			require.ErrorIs(t, failure(d.Resume(t.Context(), b.ID)), errdefs.Conflict)
			b.Restart()
			assert.Equal(t, "kept", b.Sh("cat /file"))
			d.Start()
			boots := d.Calls("Hypervisor.Boot")
			assert.False(t, d.Start().VM().Booted)
			assert.Equal(t, boots, d.Calls("Hypervisor.Boot"))
		},
	})
}

func TestWorkspaces(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		ctx, name := t.Context(), strings.Repeat("w", 64)
		must := func(w api.Workspace, err error) api.Workspace {
			require.NoError(t, err)
			return w
		}
		w := must(d.CreateWorkspace(ctx, api.WorkspaceRequest{Name: name, SnapshotTag: base}))
		d.Box(w.LiveSandboxID).Eval("count = 0")
		for range 2 {
			before := w.LiveSandboxID
			d.Box(before).Eval("count += 1")
			w = must(d.SuspendWorkspace(ctx, name))
			require.Equal(t, []string{"suspended", ""}, []string{w.Status, w.LiveSandboxID})
			require.Empty(t, d.VMs())
			w = must(d.ResumeWorkspace(ctx, name))
			require.NotEqual(t, before, w.LiveSandboxID)
		}
		d.RestartDaemon()
		assert.Equal(t, "2", d.Box(must(d.Workspace(ctx, name)).LiveSandboxID).Eval("count"))
		assertRefusals(t, d.Caller,
			refusal{"POST /v1/workspaces", `{"name":"` + name + `","snapshot_tag":"python"}`, 409, "already exists"},
			refusal{"POST /v1/workspaces", `{"name":"a/b","snapshot_tag":"python"}`, 400, "name"},
			refusal{"POST /v1/workspaces", `{"name":"other","snapshot_tag":"absent"}`, 404, "snapshot absent"},
			refusal{"POST /v1/workspaces/" + name + "/resume", ``, 400, "already running"},
			refusal{"POST /v1/workspaces/absent/suspend", `{"diff":true}`, 404, "workspace absent not found"})
		d.Box(w.LiveSandboxID).Kill()
		assert.Equal(t, "stale", must(d.Workspace(ctx, name)).Status)
		require.NoError(t, d.DeleteWorkspace(ctx, name))
		assert.JSONEq(t, "[]", send(d.Caller, "GET /v1/workspaces", "").Body)
		requireOnlyBase(t, d)
	})
}
