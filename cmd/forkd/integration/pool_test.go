package integration

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/engine/enginetest"
	"github.com/forkd/forkd/core/errdefs"
)

// pool describes one after it has had time to fill.
func pool(t *testing.T, d *daemon, tag string) api.Pool {
	advance(10 * time.Second)
	pools, err := d.Pools(t.Context())
	require.NoError(t, err)
	return append(slices.DeleteFunc(pools, func(pool api.Pool) bool { return pool.Tag != tag }), api.Pool{})[0]
}

func withPool(size int) daemontest.Option {
	return daemontest.WithConfig(func(c *config.Config) { c.PoolSize = size })
}

func TestPool(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"its children are unlisted and offline, and then get their identity and options": func(t *testing.T, d *daemon) {
			require.Equal(t, 2, pool(t, d, base).Ready)
			assert.Empty(t, listed(t, d.Caller))
			for _, vm := range d.VMs() {
				assert.Nil(t, vm.Egress())
			}
			options := api.ChildOptions{N: new(3), Env: map[string]string{"FROM": "spawn"}, Network: &api.Network{Allow: []string{"a.test"}}}
			children := d.Boxes(spawn(t, d.Caller, options))
			assert.Equal(t, []bool{true, true, false}, []bool{children[0].Pooled, children[1].Pooled, children[2].Pooled})
			for _, child := range children {
				assert.Equal(t, child.ID+"\nspawn", child.Sh("hostname; echo $FROM"))
				assert.Equal(t, []string{"a.test"}, child.VM().Egress().GetPolicy().GetAllow())
			}
			assert.Equal(t, 2, pool(t, d, base).Ready)
		},
		"a child of it is an ordinary sandbox, and outlives the daemon, which removes the rest": func(t *testing.T, d *daemon) {
			pool(t, d, base)
			child := founder(d.Caller)
			live(t, child, "a", "a")
			live(t, child.Fork(), "b", "ab")
			pool(t, d, base)
			d.Config.PoolSize = 0
			d.RestartDaemon()
			assert.Equal(t, 2, d.Holdings().VMMs)
			assert.True(t, child.Info().Pooled)
		},
		"what a waiting child cannot become is started afresh": func(t *testing.T, d *daemon) {
			pool(t, d, base)
			for _, options := range []api.ChildOptions{{Reseed: new(false)}, {DiskIOPS: new(int64(5000))}, {Cold: true}} {
				assert.False(t, d.Start(options).Pooled)
			}
		},
		"a child that dies while it waits is replaced": func(t *testing.T, d *daemon) {
			pool(t, d, base)
			for _, vm := range d.VMs() {
				vm.Kill("a crash")
			}
			assert.Equal(t, "2", d.Start().Eval("1 + 1"))
			assert.Equal(t, 2, pool(t, d, base).Ready)
			assert.Len(t, d.VMs(), 3)
		},
		"it says why it cannot fill, and fills once it can": func(t *testing.T, d *daemon) {
			pool(t, d, base)
			broken := d.Fail("Hypervisor.Load")
			d.Start()
			assert.Contains(t, pool(t, d, base).Warning, enginetest.ErrInjected.Error())
			broken.Clear()
			advance(5 * time.Minute)
			assert.Equal(t, api.Pool{Tag: base, Size: 2, Ready: 2}, pool(t, d, base))
		},
		"a snapshot with a command or code running has none": func(t *testing.T, d *daemon) {
			for tag, work := range map[string]api.ProcessRequest{"command": {Args: []string{"sleep", "9000"}}, "code": {Code: new("time.sleep(9000)")}} {
				source := d.Start()
				require.NoError(t, failure(d.StartProcess(t.Context(), source.ID, work)))
				source.Branch(tag)
				require.NoError(t, failure(d.SetPoolSize(t.Context(), tag, 1)))
				assert.Contains(t, pool(t, d, tag).Warning, "were running in it")
				assert.False(t, d.StartFrom(tag).Pooled)
			}
		},
		"an idle branch has one, across a restart, until it is deleted": func(t *testing.T, d *daemon) {
			source := d.Start()
			source.Eval("kept = 1")
			source.Branch("idle")
			source.Kill()
			require.NoError(t, failure(d.SetPoolSize(t.Context(), "idle", 1)))
			require.Equal(t, 1, pool(t, d, "idle").Ready)
			d.Shutdown()
			assert.Zero(t, d.Holdings().VMMs)
			d.StartDaemon()
			require.Equal(t, 1, pool(t, d, "idle").Ready)
			child := d.StartFrom("idle")
			assert.Equal(t, []any{true, "1"}, []any{child.Pooled, child.Eval("kept")})
			child.Kill()
			require.NoError(t, d.DeleteSnapshot(t.Context(), "idle", client.DeleteOptions{}))
			require.NoError(t, failure(d.SetPoolSize(t.Context(), base, 0)))
			requireOnlyBase(t, d)
		},
		"mistakes": func(t *testing.T, d *daemon) {
			require.ErrorIs(t, failure(d.SetPoolSize(t.Context(), "absent", 1)), errdefs.NotFound)
			require.ErrorContains(t, failure(d.SetPoolSize(t.Context(), base, 1001)), "limits.children")
		},
	}, withPool(2))
}

func TestAutoPool(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"it begins with the first spawn, and an idle daemon holds no VM": func(t *testing.T, d *daemon) {
			advance(time.Minute)
			require.Zero(t, d.Holdings().VMMs)
			for round := range 20 {
				child := d.Start()
				assert.Equal(t, round > 0, child.Pooled)
				child.Kill()
				require.Equal(t, api.Pool{Tag: base, Size: 1, Ready: 1}, pool(t, d, base))
			}
			advance(time.Minute)
			requireOnlyBase(t, d)
		},
		"it grows to a batch that is repeated, and shrinks with the demand": func(t *testing.T, d *daemon) {
			for _, size := range []int{1, 5} {
				d.Boxes(spawn(t, d.Caller, api.ChildOptions{N: new(5)}))
				require.Equal(t, size, pool(t, d, base).Ready)
			}
			for range 4 {
				advance(20 * time.Second)
				assert.True(t, d.Start().Pooled)
			}
			assert.LessOrEqual(t, pool(t, d, base).Ready, 2)
		},
		"forks, and spawns that it cannot serve, make none": func(t *testing.T, d *daemon) {
			d.Start(api.ChildOptions{Reseed: new(false)}).Fork()
			d.Start(api.ChildOptions{Cold: true})
			advance(10 * time.Second)
			assert.Equal(t, 3, d.Holdings().VMMs)
		},
		"a size that is set wins, also 0": func(t *testing.T, d *daemon) {
			require.NoError(t, failure(d.SetPoolSize(t.Context(), base, 0)))
			d.Start()
			assert.Zero(t, pool(t, d, base))
		},
		"the children of a branch wait stopped, and do not keep it from being deleted": func(t *testing.T, d *daemon) {
			source := founder(d.Caller)
			live(t, source, "a", "a")
			source.Branch("idle")
			source.Kill()
			require.NoError(t, failure(d.SetPoolSize(t.Context(), base, 0)))
			d.StartFrom("idle").Kill()
			require.Equal(t, 1, pool(t, d, "idle").Ready)
			require.False(t, d.VMs()[0].Running())
			child := d.StartFrom("idle")
			require.True(t, child.Pooled)
			live(t, child, "b", "ab")
			child.Kill()
			pool(t, d, "idle")
			require.NoError(t, d.DeleteSnapshot(t.Context(), "idle", client.DeleteOptions{}))
			assert.Equal(t, 1, d.Holdings().Layers, "its space is free when the call returns")
			requireOnlyBase(t, d)
		},
		"the children of a template with a server wait stopped": func(t *testing.T, d *daemon) {
			buildApp(t, d)
			d.StartFrom("app").Kill()
			require.Equal(t, 1, pool(t, d, "app").Ready)
			require.False(t, d.VMs()[0].Running())
			child := d.StartFrom("app")
			require.True(t, child.Pooled)
			requireApp(t, child)
		},
		"a tenant is served from the pool of a shared snapshot, and its own have none": func(t *testing.T, d *daemon) {
			acme := d.NewTenant("acme", api.Quota{})
			acme.Start().Branch("own")
			acme.StartFrom("own")
			advance(10 * time.Second)
			assert.Equal(t, []bool{true, false}, []bool{acme.Start().Pooled, acme.StartFrom("own").Pooled})
		},
	}, withPool(config.AutoPool))
}

func TestAutoPoolsShareASmallPartOfTheFreeMemory(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		d.Start().Branch("other")
		for range 3 {
			for _, child := range d.Boxes(spawn(t, d.Caller, api.ChildOptions{N: new(20)})) {
				child.Kill()
			}
		}
		assert.Equal(t, 2, pool(t, d, base).Size)
		d.StartFrom("other")
		assert.Equal(t, []int{1, 1}, []int{pool(t, d, "other").Ready, pool(t, d, base).Ready})
	}, withPool(config.AutoPool), roomFor(2200))
}

func TestPoolTakesOnlyCapacityThatCallersDoNotWant(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		filled := pool(t, d, base)
		assert.Contains(t, filled.Warning, "no memory to spare")
		assert.Positive(t, filled.Ready)
		capacity, err := d.Capacity(t.Context())
		require.NoError(t, err)
		assert.Equal(t, 8, *capacity.Host.FreeSandboxes)
		d.Boxes(spawn(t, d.Caller, api.ChildOptions{N: new(8), Reseed: new(false)}))
		assert.Zero(t, pool(t, d, base).Ready)
		assert.Len(t, d.VMs(), 8)
	}, withPool(50), roomFor(8))
}
