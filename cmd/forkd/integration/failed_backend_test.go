package integration

import (
	"context"
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/engine/enginetest"
	"github.com/forkd/forkd/core/errdefs"
)

func TestAVMThatCannotBeStoppedIsCountedUntilItIs(t *testing.T) {
	for name, c := range map[string]struct {
		end  func(t *testing.T, c *daemontest.Caller, b daemontest.Box)
		left int
	}{
		"kill": {func(t *testing.T, c *daemontest.Caller, b daemontest.Box) {
			require.ErrorContains(t, c.Kill(t.Context(), b.ID), "goes on trying")
			require.Equal(t, daemontest.Gone, b.State())
		}, 0},
		"pause":    {func(_ *testing.T, _ *daemontest.Caller, b daemontest.Box) { b.Pause() }, 0},
		"rollback": {func(_ *testing.T, _ *daemontest.Caller, b daemontest.Box) { b.Rollback(daemontest.Base) }, 1},
		"restart":  {func(_ *testing.T, _ *daemontest.Caller, b daemontest.Box) { b.Restart() }, 1},
		"failure": {func(t *testing.T, _ *daemontest.Caller, b daemontest.Box) {
			b.VM().LoseDisk("its server has gone")
			synctest.Wait()
			require.Equal(t, "failed", b.State())
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
				acme := d.NewTenant("acme", api.Quota{MaxSandboxes: new(1)})
				b := acme.Start()
				old := b.VM()
				stuck := d.Inject(enginetest.Fault{Method: "Hypervisor.Stop", Instance: old.ID})
				c.end(t, acme, b)
				daemontest.Advance(time.Hour)
				require.True(t, old.Alive())
				assert.Equal(t, c.left+1, usage(t, acme).Sandboxes)
				_, err := acme.Spawn(t.Context(), api.SpawnRequest{SnapshotTag: daemontest.Base})
				require.ErrorIs(t, err, errdefs.OverQuota)

				stuck.Clear()
				daemontest.Advance(time.Minute)
				assert.False(t, old.Alive())
				assert.Equal(t, c.left, usage(t, acme).Sandboxes)
			})
		})
	}
}

func TestEachStepOfAKillIsRetried(t *testing.T) {
	for _, method := range []string{"Memory.Release", "Network.Release", "Storage.ReleaseDisk"} {
		t.Run(method, func(t *testing.T) {
			daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
				before := d.Holdings()
				source := d.Start()
				child := source.Fork()
				source.Kill()
				d.Inject(enginetest.Fault{Method: method, Times: 3})
				require.Error(t, d.Kill(t.Context(), child.ID))
				daemontest.Advance(time.Minute)
				assert.Equal(t, before, d.Holdings(), "the fork's layer has gone too")
			})
		})
	}
}

func TestAGuestThatCannotBeResumedAfterACaptureHasFailed(t *testing.T) {
	for name, capture := range map[string]func(context.Context, *daemontest.Daemon, string) error{
		"fork": func(ctx context.Context, d *daemontest.Daemon, id string) error {
			_, err := d.Fork(ctx, id, api.ChildOptions{})
			return err
		},
		"branch": func(ctx context.Context, d *daemontest.Daemon, id string) error {
			_, err := d.Branch(ctx, id, api.BranchRequest{})
			return err
		},
		"a pause that fails": func(ctx context.Context, d *daemontest.Daemon, id string) error {
			d.FailNext("Storage.ExportSeal")
			_, err := d.Pause(ctx, id)
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
				b := d.Start()
				b.Sh("echo kept >/note; sync")
				d.Inject(enginetest.Fault{Method: "Hypervisor.Resume", Instance: b.VM().ID})
				require.Error(t, capture(t.Context(), d, b.ID))
				failed := b.Info()
				require.Equal(t, "failed", failed.State)
				assert.Contains(t, *failed.Reason, "could not be resumed")
				assert.Empty(t, d.VMs())
				b.Restart()
				assert.Equal(t, "kept", b.Sh("cat /note"))
			})
		})
	}
}

func TestACallWhoseVMDiesReturnsOnceTheSandboxHasFailed(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
		b := d.Start()
		d.Inject(enginetest.Fault{Method: "Hypervisor.Stop", Delay: time.Second})
		ended := inBackground(func() error {
			_, err := d.Exec(t.Context(), b.ID, api.ExecRequest{Args: []string{"sleep", "20"}})
			return err
		})
		b.VM().Kill("it was ended by SIGKILL")
		require.ErrorContains(t, <-ended, "ended by SIGKILL")
		assert.Equal(t, "failed", b.State())
	})
}

func TestTheVMThatADiffReadsIsAdmittedLikeAnyOther(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
		acme := d.NewTenant("acme", api.Quota{MaxSandboxes: new(1)})
		b := acme.Start()
		b.Sh("echo new >/note")
		size := usage(t, acme).MemoryMiB
		diff := func(maxMemoryMiB int64) error {
			_, err := d.UpdateTenant(t.Context(), "acme", api.TenantPatch{Quota: api.Quota{MaxMemoryMiB: &maxMemoryMiB}})
			if err == nil {
				_, err = acme.Diff(t.Context(), b.ID, api.DiffOptions{Against: daemontest.Base})
			}
			return err
		}
		loads := d.Calls("Hypervisor.Load")
		err := diff(2*size - 1)
		require.ErrorIs(t, err, errdefs.OverQuota)
		require.ErrorContains(t, err, "max_memory_mib")
		require.Equal(t, loads, d.Calls("Hypervisor.Load"))

		loading := d.Block("Hypervisor.Load")
		ended := inBackground(func() error { return diff(2 * size) })
		assert.Equal(t, 2*size, usage(t, acme).MemoryMiB)
		loading.Clear()
		require.NoError(t, <-ended)
		assert.Equal(t, size, usage(t, acme).MemoryMiB)
	})
}

func TestTrafficThatComesTogetherBootsAnE2BSandboxOnce(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
		key := []string{"Authorization", "", "X-Api-Key", d.Token, "Content-Type", "application/json"}
		var made struct{ SandboxID, EnvdAccessToken string }
		d.Do("POST", "/sandboxes", `{"templateID": "python", "timeout": 600, "autoPause": true, "autoResume": {"enabled": true}}`, key...).Decode(&made)
		_, err := d.Exec(t.Context(), made.SandboxID, api.ExecRequest{Args: []string{"sh", "-c", "echo kept >/note"}})
		require.NoError(t, err)
		require.Equal(t, http.StatusNoContent, d.Do("POST", "/sandboxes/"+made.SandboxID+"/pause", `{"memory": false}`, key...).Status)

		boots := d.Calls("Hypervisor.Boot")
		d.Inject(enginetest.Fault{Method: "Hypervisor.Boot", Delay: time.Second})
		var calls sync.WaitGroup
		for range 6 {
			calls.Go(func() {
				reply := d.Do("GET", "/files?path=/note&username=root", "", "Authorization", "", "E2b-Sandbox-Id", made.SandboxID, "E2b-Sandbox-Port", "49983", "X-Access-Token", made.EnvdAccessToken)
				assert.Equal(t, "kept\n", reply.Body)
			})
		}
		calls.Wait()
		assert.Equal(t, boots+1, d.Calls("Hypervisor.Boot"))
	})
}
