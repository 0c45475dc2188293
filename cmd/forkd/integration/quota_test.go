package integration

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image/oci/ocitest"
)

var patient = api.ChildOptions{WaitSecs: new(3600.0)}

func beginSpawn(t *testing.T, c *caller, options api.ChildOptions) <-chan outcome[[]api.Sandbox] {
	return begin(func() ([]api.Sandbox, error) { return spawn(t, c, options) })
}

func TestQuotas(t *testing.T) {
	two := api.Quota{MaxSandboxes: new(2)}
	runEach(t, map[string]func(*testing.T, *daemon){
		"spawns, forks and a resume race for one place": func(t *testing.T, d *daemon) {
			ctx, user := t.Context(), d.NewTenant("modest", two)
			source, sleeper := user.Start(), user.Start()
			sleeper.Pause()
			var racing sync.WaitGroup
			outcomes := make([]error, 9)
			racing.Go(func() { _, outcomes[0] = user.Ping(ctx, sleeper.ID) })
			for i := 1; i < len(outcomes); i += 2 {
				racing.Go(func() { _, outcomes[i] = user.Fork(ctx, source.ID, api.ChildOptions{}) })
				racing.Go(func() { _, outcomes[i+1] = spawn(t, user, api.ChildOptions{}) })
			}
			racing.Wait()
			assert.Equal(t, []error{nil}, slices.DeleteFunc(outcomes, func(err error) bool { return errors.Is(err, errdefs.OverQuota) }))
			assert.Len(t, d.VMs(), 2)
		},
		"a refusal names the quota, and a rollback or a restart keeps its place": func(t *testing.T, d *daemon) {
			user := d.NewTenant("modest", two)
			first, second := user.Start(), user.Start()
			reply := send(user, "POST /v1/sandboxes", `{"snapshot_tag":"python","wait_secs":0.01}`)
			assert.Equal(t, []any{429, "1"}, []any{reply.Status, reply.Header.Get("Retry-After")})
			assert.Contains(t, reply.Body, "after waiting 10ms (wait_secs): tenant modest has 2 running sandboxes")
			first.Rollback(base)
			first.Restart()
			second.Pause()
			for cause, quota := range map[string]api.Quota{"max_memory_mib is 1000": {MaxMemoryMiB: new(int64(1000))}, "max_cpu is 1.5": {MaxCPU: new(1.5)}} {
				patch := api.TenantPatch{Quota: quota, Unlimited: []string{"max_sandboxes", "max_memory_mib", "max_cpu"}}
				require.NoError(t, failure(d.UpdateTenant(t.Context(), "modest", patch)))
				assertRefusals(t, user, refusal{"POST /v1/sandboxes/" + second.ID + "/resume", ``, 429, cause})
			}
		},
		"a batch is admitted whole or not at all": func(t *testing.T, d *daemon) {
			user := d.NewTenant("modest", two)
			user.Start()
			require.ErrorIs(t, failure(spawn(t, user, api.ChildOptions{N: new(2)})), errdefs.OverQuota)
			require.ErrorIs(t, failure(spawn(t, user, api.ChildOptions{N: new(3), WaitSecs: patient.WaitSecs})), errdefs.OverQuota)
			assert.Equal(t, 1, d.Calls("Hypervisor.Launch"))
		},
		"a resume that waits can be killed": func(t *testing.T, d *daemon) {
			user := d.NewTenant("modest", api.Quota{MaxSandboxes: new(1)})
			sleeper := user.Start()
			sleeper.Pause()
			user.Start()
			woken := begin(func() (api.Sandbox, error) {
				return user.ResumeWith(t.Context(), sleeper.ID, api.ResumeRequest{WaitSecs: patient.WaitSecs})
			})
			require.Equal(t, 1, usage(t, user).Queued)
			sleeper.Kill()
			require.ErrorIs(t, (<-woken).err, errdefs.NotFound)
			assert.Zero(t, usage(t, user).Queued)
		},
		"calls that wait go ahead in order, after a kill, a pause or a failure": func(t *testing.T, d *daemon) {
			user := d.NewTenant("modest", api.Quota{MaxSandboxes: new(1)})
			holder := user.Start()
			waiting := []<-chan outcome[[]api.Sandbox]{beginSpawn(t, user, patient), beginSpawn(t, user, patient), beginSpawn(t, user, patient)}
			for i, leave := range []func(box){box.Kill, func(b box) { b.Pause() }, func(b box) { b.VM().Kill("a crash") }} {
				require.Equal(t, len(waiting)-i, usage(t, user).Queued)
				leave(holder)
				granted := <-waiting[i]
				holder = user.Boxes(granted.value, granted.err)[0]
			}
			now := usage(t, user)
			assert.Equal(t, api.Usage{Sandboxes: 1, Paused: 1, Failed: 1, MemoryMiB: 512, CPU: 1, DiskBytes: now.DiskBytes}, now)
		},
		"the disk quota refuses uploads, packs and branches": func(t *testing.T, d *daemon) {
			ctx, user := t.Context(), d.NewTenant("hoarder", api.Quota{MaxDiskMiB: new(int64(1))})
			_, err := user.Upload(ctx, bytes.NewReader(ocitest.Tar(t, ocitest.File("big", strings.Repeat("x", 2<<20)))))
			require.ErrorIs(t, err, errdefs.OverQuota)
			big := d.Start()
			big.Sh("noise 600000 >/big")
			big.Branch("big")
			require.ErrorContains(t, failure(user.Unpack(ctx, bytes.NewReader(pack(t, d.Caller, "big")), client.UnpackOptions{})), "max_disk_mib is 1")
			assert.Zero(t, usage(t, user).DiskBytes)
			b := user.Start()
			b.Sh("noise 600000 >/big")
			assertRefusals(t, user, refusal{"POST /v1/sandboxes/" + b.ID + "/branch", ``, 429, "max_disk_mib is 1"})
			assert.Equal(t, []string{base}, tags(t, user))
		},
		"a sandbox that writes past the disk quota is paused": func(t *testing.T, d *daemon) {
			user := d.NewTenant("hoarder", api.Quota{MaxDiskMiB: new(int64(1))})
			b := user.Start()
			b.Sh("noise 1000000 >/big; sync")
			advance(10 * time.Second)
			assert.Contains(t, text(b.Info().Reason), "max_disk_mib")
			assertRefusals(t, user,
				refusal{"POST /v1/sandboxes/" + b.ID + "/ping", ``, 429, "max_disk_mib"},
				refusal{"POST /v1/sandboxes", `{"snapshot_tag":"python"}`, 429, "max_disk_mib"})
			b.Kill()
			advance(time.Second)
			assert.Zero(t, usage(t, user).DiskBytes)
		},
	})
}

// roomFor gives the host memory for so many children. The real host must have 1 MiB free for each.
func roomFor(children int64) daemontest.Option {
	return daemontest.WithConfig(func(c *config.Config) {
		c.Limits.MemoryBytes, c.Limits.ChildReserveBytes, c.Limits.HostReserveBytes = children<<20, 1<<20, 0
	})
}

func TestAFullHost(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"refuses at once what could never fit": func(t *testing.T, d *daemon) {
			_, err := spawn(t, d.Caller, api.ChildOptions{N: new(1000)})
			require.ErrorIs(t, err, errdefs.Unavailable)
			require.ErrorContains(t, err, "the host is full")
			assert.Zero(t, d.Calls("Hypervisor.Launch"))
		},
		"leaves another tenant its turn during a flood": func(t *testing.T, d *daemon) {
			const flood = 200
			flooder, other := d.NewTenant("flooder", api.Quota{}), d.NewTenant("other", api.Quota{})
			first, _ := flooder.Start(), flooder.Start()
			for range flood {
				beginSpawn(t, flooder, patient)
			}
			reply := send(other, "POST /v1/sandboxes", `{"snapshot_tag":"python"}`)
			assert.Equal(t, []any{503, "1"}, []any{reply.Status, reply.Header.Get("Retry-After")})
			capacity, err := other.Capacity(t.Context())
			require.NoError(t, err)
			assert.Zero(t, *capacity.Host.FreeSandboxes)

			waiting := beginSpawn(t, other, patient)
			first.Kill()
			granted := <-waiting
			served := other.Boxes(granted.value, granted.err)[0]
			assert.Equal(t, flood, usage(t, flooder).Queued, "it has passed all those")
			served.Kill()
			advance(time.Second)
			assert.Equal(t, flood-1, usage(t, flooder).Queued)
		},
		"runs all rollouts that are submitted at once": func(t *testing.T, d *daemon) {
			var rollouts errgroup.Group
			for i := range 24 {
				rollouts.Go(func() error {
					children, err := spawn(t, d.Caller, patient)
					if err != nil {
						return err
					}
					assert.LessOrEqual(t, len(d.VMs()), 2, "a VM runs that is not counted")
					result, err := d.Eval(t.Context(), children[0].ID, api.EvalRequest{Code: fmt.Sprintf("time.sleep(1); %d + 1", i)})
					assert.Equal(t, fmt.Sprint(i+1), text(result.Result))
					return errors.Join(err, d.Kill(t.Context(), children[0].ID))
				})
			}
			require.NoError(t, rollouts.Wait())
			assert.Zero(t, usage(t, d.Caller))
		},
	}, roomFor(2))
}
