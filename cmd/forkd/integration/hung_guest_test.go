package integration

import (
	"context"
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

// hangNext makes the agent of the next VM that is restored silent, as one that was stopped before its snapshot is.
func hangNext(d *daemontest.Daemon) {
	loaded := d.Inject(enginetest.Fault{Method: "Hypervisor.Load", After: true, Block: true, Times: 1})
	go func() {
		<-loaded.Reached
		newestVM(d).SetHung(true)
		loaded.Clear()
	}()
}

func newestVM(d *daemontest.Daemon) *enginetest.VM {
	vms := d.VMs()
	return vms[len(vms)-1]
}

// inBackground returns once the call has ended or is blocked.
func inBackground(call func() error) <-chan error {
	ended := make(chan error, 1)
	go func() { ended <- call() }()
	synctest.Wait()
	return ended
}

func TestNoGuestDelaysAKillOrAChangeOfSettings(t *testing.T) {
	hung := func(_ *daemontest.Daemon, b daemontest.Box) { b.VM().SetHung(true) }
	for name, c := range map[string]struct {
		prepare func(*daemontest.Daemon, daemontest.Box)
		call    func(ctx context.Context, c *daemontest.Caller, id string) error
	}{
		"a command that wakes it": {
			func(d *daemontest.Daemon, b daemontest.Box) { b.Pause(); hangNext(d) },
			func(ctx context.Context, c *daemontest.Caller, id string) error {
				_, err := c.Exec(ctx, id, api.ExecRequest{Args: []string{"true"}})
				return err
			},
		},
		"a rollback": {
			func(d *daemontest.Daemon, _ daemontest.Box) { hangNext(d) },
			func(ctx context.Context, c *daemontest.Caller, id string) error {
				_, err := c.Rollback(ctx, id, daemontest.Base)
				return err
			},
		},
		"a pause": {hung, func(ctx context.Context, c *daemontest.Caller, id string) error {
			_, err := c.Pause(ctx, id)
			return err
		}},
		"a restart": {hung, func(ctx context.Context, c *daemontest.Caller, id string) error {
			_, err := c.Restart(ctx, id)
			return err
		}},
		"a branch": {hung, func(ctx context.Context, c *daemontest.Caller, id string) error {
			_, err := c.Branch(ctx, id, api.BranchRequest{})
			return err
		}},
	} {
		t.Run(name, func(t *testing.T) {
			daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
				acme := d.NewTenant("acme", api.Quota{})
				b, other := acme.Start(), acme.Start()
				c.prepare(d, b)
				stuck := inBackground(func() error { return c.call(t.Context(), acme, b.ID) })
				require.Empty(t, stuck, "it waits for the guest")

				began := time.Now() // the bubble's clock moves only if a call waits
				patched := b.Update(api.SandboxPatch{Labels: map[string]string{"a": "b"}, Network: &api.Network{Deny: []string{"own.test"}}})
				assert.Equal(t, "b", patched.Labels["a"])
				_, err := d.UpdateTenant(t.Context(), "acme", api.TenantPatch{Network: &api.Network{Deny: []string{"all.test"}}})
				require.NoError(t, err)
				assert.Contains(t, other.VM().Egress().GetPolicy().GetDeny(), "all.test")
				b.Kill()
				other.Kill()
				require.ErrorIs(t, <-stuck, errdefs.NotFound)
				assert.Equal(t, began, time.Now())
				assert.Empty(t, d.VMs())
			})
		})
	}
}

func TestAPolicyReachesAVMThatIsStillStarting(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
		_, err := d.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: "slow", From: daemontest.Base, Start: "sleep 3600", Ready: "sleep 20"})
		require.NoError(t, err)
		b := d.StartFrom("slow")
		old := b.VM()
		restarted := inBackground(func() error { _, err := d.Restart(t.Context(), b.ID); return err })
		daemontest.Advance(5 * time.Second)
		incoming := newestVM(d)
		require.NotSame(t, old, incoming)
		require.Empty(t, restarted)

		b.Update(api.SandboxPatch{Labels: map[string]string{"a": "b"}, Network: &api.Network{Allow: []string{}}})
		assert.True(t, incoming.Egress().GetPolicy().GetRestricted())
		require.NoError(t, <-restarted)
		assert.Same(t, incoming, b.VM())
		assert.Equal(t, "b", b.Info().Labels["a"], "the restart did not store an older record")
	})
}

func TestAHungGuestDoesNotOutliveItsTimeToLive(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
		b := d.Start(api.ChildOptions{TTLSecs: new(5.0), IdlePauseSecs: new(1.0)})
		b.VM().SetHung(true)
		daemontest.Advance(5 * time.Second)
		assert.Equal(t, daemontest.Gone, b.State())
	})
}

func TestALeaseThatEndsDuringItsPauseLosesNothing(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
		b := d.Start(api.ChildOptions{LeaseSecs: new(30.0)})
		capturing := d.Block("Hypervisor.Capture")
		<-capturing.Reached
		b.Update(api.SandboxPatch{LeaseSecs: new(0.0)})
		capturing.Clear()
		daemontest.Advance(2 * time.Duration(d.Config.LeaseGraceSecs) * time.Second)
		assert.Equal(t, "paused", b.State())
	})
}

func TestRestartBootsAPausedSandboxWhoseAgentHangs(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
		b := d.Start()
		b.Sh("echo kept >/note; sync")
		b.VM().SetHung(true)
		b.Pause()
		hangNext(d)
		assert.Contains(t, b.Restart().Warning, "may be behind")
		assert.True(t, b.VM().Booted)
		assert.Equal(t, "kept", b.Sh("cat /note"))
	})
}

func TestACallerThatWaitsForAnOperationCanGiveUp(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
		b := d.Start()
		capturing := d.Block("Hypervisor.Capture")
		forked := inBackground(func() error { _, err := d.Fork(t.Context(), b.ID, api.ChildOptions{}); return err })
		impatient, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := d.Pause(impatient, b.ID)
		require.Error(t, err)
		synctest.Wait()
		capturing.Clear()
		require.NoError(t, <-forked)
		daemontest.Advance(time.Minute)
		assert.Equal(t, "running", b.State(), "the pause was not carried out later")
	})
}

func TestAHungGuestDoesNotDelayThePolicyThatComesWithItsFirstSecrets(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
		b := d.Start()
		b.VM().SetHung(true)
		patched := inBackground(func() error {
			_, err := d.Update(t.Context(), b.ID, api.SandboxPatch{
				Network: &api.Network{Allow: []string{"api.test"}}, Secrets: map[string]api.Secret{"KEY": {Value: "a long secret", Hosts: []string{"api.test"}}},
			})
			return err
		})
		assert.True(t, b.VM().Egress().GetPolicy().GetRestricted())
		require.Error(t, <-patched)
		assert.True(t, b.VM().Egress().GetPolicy().GetRestricted())
		assert.Empty(t, b.VM().Egress().GetSecrets())
		assert.Empty(t, b.Info().Secrets)
	})
}

func TestAKillDuringACaptureTakesTheGuestOfflineAtOnce(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
		b := d.Start()
		vm, writing := b.VM(), d.Block("Storage.ExportSeal")
		_, err := d.Branch(t.Context(), b.ID, api.BranchRequest{Tag: "last", Wait: new(false)})
		require.NoError(t, err)
		killed := inBackground(func() error { return d.Kill(t.Context(), b.ID) })
		assert.Equal(t, daemontest.Gone, b.State())
		assert.True(t, vm.Egress().GetPolicy().GetRestricted())
		writing.Clear()
		require.NoError(t, <-killed)
		assert.False(t, vm.Alive())
		assert.Equal(t, "running", d.StartFrom("last").State(), "the branch was seen through")
	})
}

func TestAPauseThatIsUnderWayOutlastsAShutdown(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
		b := d.Start(api.ChildOptions{IdlePauseSecs: new(30.0)})
		<-d.Inject(enginetest.Fault{Method: "Storage.ExportSeal", Delay: time.Second}).Reached
		d.Shutdown()
		assert.Empty(t, d.VMs())
		d.StartDaemon()
		assert.Equal(t, "paused", b.State())
	})
}
