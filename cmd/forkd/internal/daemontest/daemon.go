// Package daemontest runs a whole daemon in the test's process: the real engine and HTTP handler, on the fake host of
// package enginetest, with the stand-in guests of package guesttest. It starts in milliseconds and opens no socket.
//
//	func TestAForkHasItsSourcesFiles(t *testing.T) {
//		daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) { // in a synctest bubble
//			source := d.Start(api.ChildOptions{TTLSecs: new(60.0)})
//			source.Sh("echo one >note")
//			d.FailNext("Hypervisor.Load") // or Block, or Inject
//			_, err := d.Fork(t.Context(), source.ID, api.ChildOptions{})
//			require.Error(t, err)
//			d.RestartDaemon()
//			assert.Equal(t, "one", source.Fork().Sh("cat note"))
//			daemontest.Advance(time.Minute)
//			assert.Equal(t, daemontest.Gone, source.State())
//		})
//	}
//
// A Daemon has the methods of the Go client, of its Caller's shortcuts and of its Host. At the end of each test
// everything is killed and deleted, and the test fails if a VM, disk, link, layer or admitted quota is left.
//
// A bubble's clock moves only when all goroutines are blocked, and one that waits for a sync.Mutex does not count as
// blocked. So a test hangs if the daemon holds a contended mutex across a sleep or a blocked call. A published port is a
// real socket, and stops the clock too. Use New outside a bubble for those.
package daemontest

import (
	"context"
	"log/slog"
	"net"
	"net/url"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/cmd/forkd/internal/local"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/engine/enginetest"
)

// Base is the tag of the snapshot that every daemon has, and shares with its tenants.
const Base = "python"

const adminToken = "the-administrator"

// Daemon is a daemon, its host and its administrator.
type Daemon struct {
	*enginetest.Host
	*Caller
	// Engine is replaced by each start.
	Engine *engine.Engine
	// Log is what the API gives as the daemon's. Nothing else writes to it.
	Log server.RecentLog
	// AllowLeaks turns the check at the end off, for a test that damages its data directory.
	AllowLeaks bool

	t        testing.TB
	address  string
	loopback bool
	// stop is nil while the daemon is down.
	stop func()
}

// Option changes a daemon before its first start.
type Option func(*Daemon)

// WithConfig edits the configuration.
func WithConfig(edit func(*config.Config)) Option { return func(d *Daemon) { edit(&d.Config) } }

// OnLoopback listens on a real socket, for other processes and for the Go client's websockets. It is not for a bubble.
func OnLoopback(d *Daemon) { d.loopback = true }

// Run runs a test in parallel with others, in a bubble that has a daemon.
func Run(t *testing.T, test func(*testing.T, *Daemon), options ...Option) {
	t.Parallel()
	Bubble(t, func(t *testing.T) { test(t, New(t, options...)) })
}

// Bubble is synctest.Test for a test that calls New.
func Bubble(t *testing.T, test func(*testing.T)) {
	synctest.Test(t, func(t *testing.T) {
		// The clock stops with the test, and a goroutine that is between two attempts would then never end.
		t.Cleanup(func() { time.Sleep(time.Hour) })
		test(t)
	})
}

// Advance moves a bubble's clock, and waits until all that was due has been done.
func Advance(duration time.Duration) {
	time.Sleep(duration)
	synctest.Wait()
}

// New starts a daemon that has the snapshot Base, inside Bubble or outside any.
func New(t testing.TB, options ...Option) *Daemon {
	t.Helper()
	d := &Daemon{Host: enginetest.NewHost(t), t: t}
	installBase(t, d.Config.DataDir)
	for _, option := range options {
		option(d)
	}
	d.StartDaemon()
	t.Cleanup(func() {
		d.ClearFaults()
		defer d.Shutdown()
		if !t.Failed() && !d.AllowLeaks {
			d.RequireNoLeaks()
		}
	})
	return d
}

// StartDaemon starts one that is down, at the same address. It adopts the host's VMs.
func (d *Daemon) StartDaemon() {
	d.t.Helper()
	require.NoError(d.t, d.TryStart())
}

// TryStart is StartDaemon for a start that may fail.
func (d *Daemon) TryStart() error {
	ctx, cancel := context.WithCancel(context.Background())
	e, err := engine.Open(ctx, d.Options())
	if err != nil {
		cancel()
		return err
	}
	listener, stopped := d.listen(), make(chan struct{})
	d.Engine, d.stop = e, func() { cancel(); <-stopped }
	go func() {
		defer close(stopped)
		defer e.Close()
		assert.NoError(d.t, local.ServeAPI(ctx, []net.Listener{listener}, server.Options{Engine: e, Token: adminToken, Log: &d.Log}))
	}()
	if d.Caller == nil {
		d.Caller = d.As(adminToken)
	}
	return nil
}

// Shutdown stops the daemon as SIGTERM does. Its VMs run on.
func (d *Daemon) Shutdown() {
	if d.stop != nil {
		d.stop()
		d.stop = nil
	}
}

// RestartDaemon is Shutdown and StartDaemon.
func (d *Daemon) RestartDaemon() {
	d.t.Helper()
	d.Shutdown()
	d.StartDaemon()
}

// NewTenant adds a tenant, and returns it as a caller.
func (d *Daemon) NewTenant(name string, quota api.Quota) *Caller {
	d.t.Helper()
	made, err := d.CreateTenant(d.t.Context(), api.TenantRequest{Name: name, Quota: quota})
	require.NoError(d.t, err)
	return d.As(made.Token)
}

// RequireNoLeaks removes all that the API lists, Base included, and then requires the host to be empty.
func (d *Daemon) RequireNoLeaks() {
	d.t.Helper()
	if d.stop == nil {
		d.StartDaemon()
	}
	d.Eventually(func(t *assert.CollectT) {
		d.removeAll(t, "/v1/tenants", "name", "")
		d.removeAll(t, "/v1/workspaces", "name", "")
		d.removeAll(t, "/v1/sandboxes", "id", "")
		d.removeAll(t, "/v1/snapshots", "tag", "?force=true")
		capacity, err := d.Capacity(context.Background())
		require.NoError(t, err)
		assert.Zero(t, capacity.Tenant.Usage, "this is still admitted")
		assert.Zero(t, d.Holdings(), "this is left on the host")
	})
}

func (d *Daemon) removeAll(t *assert.CollectT, route, key, query string) {
	var listed []map[string]any
	d.Do("GET", route, "").Decode(&listed)
	for _, each := range listed {
		reply := d.Do("DELETE", route+"/"+url.PathEscape(each[key].(string))+query, "")
		assert.Less(t, reply.Status, 300, "deleting %s: %s", each[key], reply.Body)
	}
}

// Eventually waits until a check passes. In a bubble that takes no real time.
func (d *Daemon) Eventually(check func(*assert.CollectT)) {
	d.t.Helper()
	require.EventuallyWithT(d.t, check, time.Minute, 100*time.Millisecond)
}

// The daemons of parallel tests would share one log, so there is none unless FORKD_TEST_LOG is set.
func init() {
	if os.Getenv("FORKD_TEST_LOG") == "" {
		slog.SetDefault(slog.New(slog.DiscardHandler))
	}
}
