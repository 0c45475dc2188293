package integration

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/engine/enginetest"
)

// spares counts the empty VMMs, after they have had time to start.
func spares(d *daemon) int {
	advance(5 * time.Second)
	return d.Holdings().VMMs - len(d.VMs())
}

func TestALongBatchOpensItsLinksOnTheWayAndFailsWholeIfOneStaysClosed(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		many := api.ChildOptions{N: new(4 * runtime.GOMAXPROCS(0))}
		d.Inject(enginetest.Fault{Method: "Hypervisor.Load", Delay: 5 * time.Second})
		online := make(chan int)
		time.AfterFunc(7*time.Second, func() { online <- d.Calls("Network.Bind") })
		before := d.Calls("Network.Bind")
		children := d.Boxes(spawn(t, d.Caller, many))
		assert.Equal(t, *many.N/2, <-online-before)
		for _, child := range children {
			assert.NotNil(t, child.VM().Egress())
			child.Kill()
		}
		d.FailNext("Network.Bind")
		_, err := spawn(t, d.Caller, many)
		require.ErrorContains(t, err, enginetest.ErrInjected.Error())
		requireOnlyBase(t, d)
	})
}

func TestSpareVMMs(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"a spawn and a fork take one, and an idle daemon holds none": func(t *testing.T, d *daemon) {
			require.Zero(t, spares(d))
			d.Inject(enginetest.Fault{Method: "Hypervisor.Load", Delay: time.Second}) // and so the next spare comes a second later
			source := founder(d.Caller)
			live(t, source, "a", "a")
			for _, start := range []func() daemontest.Box{func() daemontest.Box { return d.Start() }, func() daemontest.Box { return source.Fork() }} {
				require.Equal(t, 1, spares(d))
				launches := d.Calls("Hypervisor.Launch")
				child := start()
				assert.Equal(t, launches, d.Calls("Hypervisor.Launch"))
				assert.Equal(t, child.ID, child.Sh("hostname"))
				child.Kill()
			}
			source.Kill()
			advance(time.Minute)
			requireOnlyBase(t, d)
		},
		"they follow a batch up to their limit, and shrink with the demand": func(t *testing.T, d *daemon) {
			d.Boxes(spawn(t, d.Caller, api.ChildOptions{N: new(5)}))
			require.Equal(t, 3, spares(d))
			for range 12 {
				d.Start().Kill()
				advance(5 * time.Second)
			}
			assert.Equal(t, 1, spares(d))
		},
		"a child with other limits takes none, and a boot leaves none": func(t *testing.T, d *daemon) {
			d.Start(api.ChildOptions{Cold: true})
			require.Zero(t, spares(d))
			d.Start()
			require.Equal(t, 1, spares(d))
			limited := d.Start(api.ChildOptions{DiskIOPS: new(int64(5000))})
			assert.EqualValues(t, 5000, limited.VM().Launch.GetRates().GetDiskOperations())
			require.Equal(t, 2, spares(d))
			assert.Zero(t, d.Start().VM().Launch.GetRates().GetDiskOperations())
		},
		"one that cannot load is replaced": func(t *testing.T, d *daemon) {
			d.Start()
			require.Equal(t, 1, spares(d))
			d.FailNext("Hypervisor.Load")
			assert.Equal(t, "2", d.Start().Eval("1 + 1"))
		},
		"they give their links to a start that gets none": func(t *testing.T, d *daemon) {
			d.Start()
			require.Equal(t, 1, spares(d))
			d.FailNext("Network.Prepare")
			d.Start(api.ChildOptions{Cold: true})
			assert.Zero(t, spares(d))
		},
		"a daemon that stops leaves none": func(t *testing.T, d *daemon) {
			d.Start()
			require.Equal(t, 1, spares(d))
			d.Shutdown()
			assert.Equal(t, 1, d.Holdings().VMMs)
			d.StartDaemon()
		},
	}, daemontest.WithConfig(func(c *config.Config) { c.SpareVMMs = 3 }))
}
