package integration

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/engine/enginetest"
)

type (
	daemon = daemontest.Daemon
	caller = daemontest.Caller
	box    = daemontest.Box
)

const base, gone = daemontest.Base, daemontest.Gone

var (
	run     = daemontest.Run
	advance = daemontest.Advance
)

// runEach gives each case a daemon and a bubble of its own, since a bubble has no subtests.
func runEach(t *testing.T, cases map[string]func(*testing.T, *daemon), options ...daemontest.Option) {
	t.Parallel()
	for name, test := range cases {
		t.Run(name, func(t *testing.T) { run(t, test, options...) })
	}
}

func failure[T any](_ T, err error) error { return err }

func text(optional *string) string { return *cmp.Or(optional, new("")) }

// founder starts a sandbox whose lineage is kept in two places: a variable and a file.
func founder(c *caller, options ...api.ChildOptions) box {
	b := c.Start(options...)
	b.Eval("lineage = ''")
	return b
}

// live adds a word to the lineage, and checks that both places then hold the whole of it.
func live(t *testing.T, b box, word, whole string) {
	t.Helper()
	require.Equal(t, "'"+whole+"'", b.Eval("lineage += '"+word+"'; lineage"))
	require.Equal(t, whole, b.Sh("printf %s '"+word+"' >>/lineage; cat /lineage"))
}

type outcome[T any] struct {
	value T
	err   error
}

// begin returns once a call has ended or is blocked.
func begin[T any](call func() (T, error)) <-chan outcome[T] {
	ended := make(chan outcome[T], 1)
	go func() {
		value, err := call()
		ended <- outcome[T]{value, err}
	}()
	synctest.Wait()
	return ended
}

func beginScript(t *testing.T, c *caller, b box, script string) <-chan outcome[api.ExecResult] {
	return begin(func() (api.ExecResult, error) {
		return c.Exec(t.Context(), b.ID, api.ExecRequest{Args: api.Shell(script), TimeoutSecs: new(0.0)})
	})
}

func spawn(t *testing.T, c *caller, options api.ChildOptions) ([]api.Sandbox, error) {
	return c.Spawn(t.Context(), api.SpawnRequest{SnapshotTag: base, ChildOptions: options})
}

func listed(t *testing.T, c *caller) []box {
	return c.Boxes(c.Sandboxes(t.Context()))
}

func tags(t *testing.T, c *caller, labels ...string) (names []string) {
	snapshots, err := c.Snapshots(t.Context(), labels...)
	require.NoError(t, err)
	for _, snapshot := range snapshots {
		names = append(names, snapshot.Tag)
	}
	return names
}

func usage(t *testing.T, c *caller) api.Usage {
	capacity, err := c.Capacity(t.Context())
	require.NoError(t, err)
	return capacity.Tenant.Usage
}

// requireOnlyBase is for after all that the test made has been removed.
func requireOnlyBase(t *testing.T, d *daemon) {
	t.Helper()
	d.Eventually(func(t *assert.CollectT) { assert.Equal(t, enginetest.Holdings{Layers: 1}, d.Holdings()) })
	stored, err := os.ReadDir(filepath.Join(d.Config.DataDir, "snapshots"))
	require.NoError(t, err)
	require.Len(t, stored, 1)
}

func send(c *caller, call, body string, headers ...string) daemontest.Reply {
	method, path, _ := strings.Cut(call, " ")
	return c.Do(method, path, body, headers...)
}

type refusal struct {
	call, body string
	status     int
	cause      string
}

func assertRefusals(t *testing.T, c *caller, refusals ...refusal) {
	t.Helper()
	for _, r := range refusals {
		reply := send(c, r.call, r.body)
		if assert.Equal(t, r.status, reply.Status, "%s %.100s: %s", r.call, r.body, reply.Body) {
			assert.Contains(t, reply.Failure().Message, r.cause, "%s %.100s", r.call, r.body)
			assert.NotEmpty(t, reply.Failure().Code)
		}
	}
}
