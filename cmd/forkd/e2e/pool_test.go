package e2e

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
)

func (d *daemon) pool(t *testing.T, tag string) api.Pool {
	pools, err := d.Pools(within(t))
	require.NoError(t, err)
	return append(slices.DeleteFunc(pools, func(pool api.Pool) bool { return pool.Tag != tag }), api.Pool{})[0]
}

func (d *daemon) awaitPool(t *testing.T, tag string, ready int) {
	eventually(t, "the pool is full", func() bool { return d.pool(t, tag).Ready == ready })
}

func (d *daemon) withPool(t *testing.T, tag string, size int) {
	require.NoError(t, failure(d.SetPoolSize(within(t), tag, size)))
	d.awaitPool(t, tag, size)
}

func TestPooledChildrenAreTheirOwnMachinesAndGetTheirOptions(t *testing.T) {
	testenv.NotInLab(t)
	d, canLimit := newLimitingDaemon(t, "FORKD_POOL_SIZE=2")
	d.awaitPool(t, "python", 2)
	listed, err := d.Sandboxes(within(t))
	require.NoError(t, err)
	require.Empty(t, listed)
	require.NoError(t, failure(d.CreateVolume(within(t), "data")))
	options := api.ChildOptions{N: new(3), Env: map[string]string{"FROM": "spawn"}, Volumes: []api.Mount{{Name: "data", Path: "/data"}}}
	if canLimit {
		options.MemoryLimitMiB = new(int64(200))
	}
	children := d.spawnFrom(t, "python", options)
	require.Equal(t, []bool{true, true, false}, []bool{children[0].Pooled, children[1].Pooled, children[2].Pooled})

	draws := map[string]bool{}
	for i, child := range children {
		require.Equal(t, fmt.Sprintf("('%s', 'spawn', %d)", child.ID, i), child.eval(t,
			"import os, random, time; earlier = os.listdir('/data'); open('/data/' + os.uname().nodename, 'w').close(); os.uname().nodename, os.environ['FROM'], len(earlier)"))
		for _, draw := range []string{"os.urandom(16)", "random.random()", "np.random.rand()", "open('/etc/machine-id').read()"} {
			draws[child.eval(t, draw)] = true
		}
		before := time.Now()
		now, err := strconv.ParseFloat(child.eval(t, "time.time()"), 64)
		require.NoError(t, err)
		require.WithinRange(t, time.UnixMilli(int64(now*1000)), before.Add(-time.Second), time.Now().Add(time.Second))
	}
	require.Len(t, draws, 12)

	t.Run("it is an ordinary sandbox, and outlives the daemon, which sweeps the rest", func(t *testing.T) {
		children[0].eval(t, "kept = 1")
		require.Equal(t, "1", children[0].fork(t, 1)[0].eval(t, "kept"))
		d.awaitPool(t, "python", 2)
		d.signal(t, syscall.SIGKILL)
		d.env = append(d.env, "FORKD_POOL_SIZE=0")
		require.NoError(t, d.serve())
		require.Len(t, d.vmms(), 4)
		require.True(t, children[0].refresh(t).Pooled)
	})
	if canLimit {
		_, _ = d.Eval(within(t), children[1].ID, api.EvalRequest{Code: "ballast = np.ones(300 << 17)", TimeoutSecs: new(0.0)})
		eventually(t, "it has met its limit", func() bool { return strings.Contains(text(children[1].refresh(t).Reason), "memory_limit_mib") })
	}
}

func TestByDefaultASnapshotInUseHasAPoolWhoseGuestsDoNotRunOn(t *testing.T) {
	testenv.SlowInLab(t)
	d := newDaemon(t, "FORKD_POOL_SIZE=")
	require.NoError(t, failure(d.SetPoolSize(within(t), "python", 0)))
	source := d.one(t)
	source.eval(t, `
import threading, time
ticks = []
def tick():
    while True:
        ticks.append(time.time())
        time.sleep(0.05)
threading.Thread(target=tick, daemon=True).start()`)
	tag := source.branch(t)
	source.kill(t)
	d.childOf(t, tag).kill(t)
	d.awaitPool(t, tag, 1)
	from := time.Now().Add(time.Second) // past the error of the guest's clock
	time.Sleep(3 * time.Second)
	until := time.Now().Add(-time.Second)
	child := d.childOf(t, tag)
	require.True(t, child.Pooled)
	require.Equal(t, "[]", child.eval(t, fmt.Sprintf("[at for at in ticks if %d < at * 1000 < %d]", from.UnixMilli(), until.UnixMilli())))
	eventually(t, "its thread runs again", func() bool { return child.eval(t, fmt.Sprintf("ticks[-1] * 1000 > %d", until.UnixMilli())) == "True" })
	child.eval(t, "kept = 1")
	require.Equal(t, "1", child.fork(t, 1)[0].eval(t, "kept"))
}

func TestASpareVMMTakesTheNextGuest(t *testing.T) {
	d := newDaemon(t, "FORKD_SPARE_VMMS=", "FORKD_LOG_LEVEL=debug")
	instances := func() []string {
		found, _ := filepath.Glob(d.dir + "/instances/vm-*")
		return found
	}
	awaitSpare := func(launches int) []string {
		eventually(t, "a spare is ready", func() bool { return strings.Count(d.log(), "Hypervisor/Launch") == launches })
		return instances()
	}
	launches := strings.Count(d.log(), "Hypervisor/Launch")
	source := d.one(t)
	source.eval(t, "kept = 1")
	before := awaitSpare(launches + 2)
	child := source.fork(t, 1)[0]
	require.Contains(t, before, instanceOf(*child.Pid))
	require.Equal(t, fmt.Sprintf("(1, '%s')", child.ID), child.eval(t, "kept, __import__('os').uname().nodename"))

	require.Len(t, awaitSpare(launches+3), 3)
	d.signal(t, syscall.SIGKILL)
	require.NoError(t, d.serve())
	require.Len(t, instances(), 2)
	require.Len(t, d.vmms(), 2)
}

func TestPool(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	d, ctx := newDaemon(t, "FORKD_LOG_LEVEL=debug"), within(t)
	d.withPool(t, "python", 1)

	t.Run("a hand-out is one request to the guest and one transaction", func(t *testing.T) {
		before := len(d.log())
		child := d.one(t)
		require.True(t, child.Pooled)
		during, _, _ := strings.Cut(d.log()[before:], "call=spawn")
		require.Equal(t, []int{1, 1}, []int{strings.Count(during, "guest call"), strings.Count(during, "store transaction")}, during)
		child.kill(t)
	})
	t.Run("a snapshot with a command or code running has no pool", func(t *testing.T) {
		for _, start := range []func(box){
			func(b box) { b.sh(t, "sleep 9000 &") },
			func(b box) {
				b.open(t, message{"type": "start", "code": "print('begun'); __import__('time').sleep(9000)"}).Until("begun")
			},
		} {
			source := d.one(t)
			start(source)
			tag := source.branch(t)
			source.kill(t)
			d.ok(t, "pool", tag, "1")
			eventually(t, "it says why", func() bool { return strings.Contains(d.ok(t, "pool"), "were running in it") })
			child := d.childOf(t, tag)
			require.False(t, child.Pooled)
			child.kill(t)
			require.NoError(t, d.DeleteSnapshot(ctx, tag, client.DeleteOptions{}))
		}
	})
}
