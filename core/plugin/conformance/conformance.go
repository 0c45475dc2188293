// Package conformance holds one test suite for each plugin contract. A suite
// starts the backend as a process and calls it over the wire, as the daemon does.
//
// A backend's test is:
//
//	func TestMain(m *testing.M) { conformance.Main(m, func() { network.Kind.Serve(New) }) }
//	func TestConformance(t *testing.T) { conformance.Network(t, conformance.Self(t)) }
package conformance

import (
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/plugin"
)

const serveArgument = "serve-as-forkd-plugin"

// Main runs the tests, or calls serve when the test program was started as the plugin.
func Main(m *testing.M, serve func()) {
	if len(os.Args) == 2 && os.Args[1] == serveArgument {
		serve()
		return
	}
	os.Exit(m.Run())
}

// Self describes the test program as a plugin, with a data directory of its own.
func Self(t *testing.T) plugin.Spec {
	program, err := os.Executable()
	require.NoError(t, err)
	return plugin.Spec{Name: "under-test", Command: []string{program, serveArgument}, DataDir: t.TempDir()}
}

// start also returns a function that kills the plugin, which the next call restarts.
func start[Server, Client any](t *testing.T, kind plugin.Kind[Server, Client], spec plugin.Spec) (client Client, crash func()) {
	client, process, err := kind.Start(spec)
	require.NoError(t, err)
	t.Cleanup(process.Close)
	return client, func() {
		pid := process.Pid()
		require.Positive(t, pid)
		require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
		require.Eventually(t, func() bool { return process.Pid() == 0 }, time.Minute, time.Millisecond)
	}
}

// result is a call's reply and error.
type result[Reply any] struct {
	reply Reply
	err   error
}

func got[Reply any](reply Reply, err error) result[Reply] { return result[Reply]{reply, err} }

func (r result[Reply]) ok(t *testing.T) Reply {
	t.Helper()
	require.NoError(t, r.err)
	return r.reply
}

func (r result[Reply]) fails(t *testing.T, class error) {
	t.Helper()
	require.ErrorIs(t, r.err, class)
}
