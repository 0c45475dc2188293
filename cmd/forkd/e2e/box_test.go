package e2e

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// box is a sandbox under test.
type box struct {
	api.Sandbox
	daemon *daemon
}

// own kills the shared daemon's sandboxes when the test ends. Other daemons end with their test.
func (d *daemon) own(t testing.TB, sandboxes []api.Sandbox, err error) []box {
	t.Helper()
	require.NoError(t, err)
	boxes := make([]box, len(sandboxes))
	for i, sandbox := range sandboxes {
		boxes[i] = box{sandbox, d}
		t.Cleanup(func() {
			if t.Failed() {
				boxes[i].logDeath(t)
			}
			if d != shared {
				return
			}
			if err := d.Kill(context.Background(), sandbox.ID); !errors.Is(err, errdefs.NotFound) {
				require.NoError(t, err)
			}
		})
	}
	return boxes
}

// logDeath shows a failed sandbox's console, which a test's own message seldom has.
func (b box) logDeath(t testing.TB) {
	if sandbox, err := b.daemon.Sandbox(context.Background(), b.ID); err == nil && sandbox.State == "failed" {
		t.Logf("sandbox %s had failed: %s", b.ID, text(sandbox.Reason))
	}
}

func (d *daemon) spawnFrom(t testing.TB, tag string, options api.ChildOptions) []box {
	t.Helper()
	testenv.RequireVMs(t)
	sandboxes, err := d.Spawn(within(t), api.SpawnRequest{SnapshotTag: tag, ChildOptions: options})
	if err == nil {
		d.reportBackends()
	}
	return d.own(t, sandboxes, err)
}

func (d *daemon) spawn(t testing.TB, n int) []box {
	t.Helper()
	boxes := d.spawnFrom(t, "python", api.ChildOptions{N: &n})
	require.Len(t, boxes, n)
	return boxes
}

func (d *daemon) one(t testing.TB) box { return d.spawn(t, 1)[0] }

func (b box) execWith(t testing.TB, request api.ExecRequest) api.ExecResult {
	t.Helper()
	if request.TimeoutSecs == nil {
		request.TimeoutSecs = new(patience.Seconds())
	}
	result, err := b.daemon.Exec(within(t), b.ID, request)
	require.NoError(t, err)
	return result
}

func shell(script string) []string { return []string{"bash", "-c", script} }

func (b box) try(t testing.TB, script string) api.ExecResult {
	t.Helper()
	return b.execWith(t, api.ExecRequest{Args: shell(script)})
}

// sh runs a script that must succeed, and returns its output.
func (b box) sh(t testing.TB, script string) string {
	t.Helper()
	result := b.try(t, "set -e -o pipefail\n"+script)
	require.Zero(t, result.ExitCode, "%s\n%+v", script, result)
	return strings.TrimSpace(result.Stdout)
}

func (b box) evalFor(t testing.TB, seconds float64, code string) api.EvalResult {
	t.Helper()
	result, err := b.daemon.Eval(within(t), b.ID, api.EvalRequest{Code: code, TimeoutSecs: &seconds})
	require.NoError(t, err)
	return result
}

func (b box) tryEval(t testing.TB, code string) api.EvalResult {
	t.Helper()
	return b.evalFor(t, patience.Seconds(), code)
}

// eval runs code that must succeed, and returns its result, or "" for none.
func (b box) eval(t testing.TB, code string) string {
	t.Helper()
	result := b.tryEval(t, code)
	require.Empty(t, text(result.Error), text(result.Traceback))
	return text(result.Result)
}

func (b box) refresh(t testing.TB) api.Sandbox {
	t.Helper()
	sandbox, err := b.daemon.Sandbox(within(t), b.ID)
	require.NoError(t, err)
	return sandbox
}

func text(optional *string) string {
	if optional == nil {
		return ""
	}
	return *optional
}

func (b box) fork(t testing.TB, n int) []box {
	t.Helper()
	children, err := b.daemon.Fork(within(t), b.ID, api.ChildOptions{N: &n})
	return b.daemon.own(t, children, err)
}

// branchWith also deletes the shared daemon's snapshots when the test ends.
func (b box) branchWith(t testing.TB, request api.BranchRequest) api.Snapshot {
	t.Helper()
	snapshot, err := b.daemon.Branch(within(t), b.ID, request)
	require.NoError(t, err)
	b.daemon.ownSnapshot(t, snapshot.Tag)
	return snapshot
}

func (d *daemon) ownSnapshot(t testing.TB, tag string) {
	if d == shared {
		t.Cleanup(func() {
			if err := d.DeleteSnapshot(context.Background(), tag, client.DeleteOptions{Force: true}); !errors.Is(err, errdefs.NotFound) {
				require.NoError(t, err)
			}
		})
	}
}

func (b box) branch(t testing.TB) string { return b.branchWith(t, api.BranchRequest{}).Tag }

func (d *daemon) childOf(t testing.TB, tag string) box {
	return d.spawnFrom(t, tag, api.ChildOptions{})[0]
}

// do makes one of the calls that take an id and return the sandbox.
func (b box) do(t testing.TB, call func(context.Context, string) (api.Sandbox, error)) api.Sandbox {
	t.Helper()
	sandbox, err := call(within(t), b.ID)
	require.NoError(t, err)
	return sandbox
}

func (b box) kill(t testing.TB) {
	t.Helper()
	require.NoError(t, b.daemon.Kill(within(t), b.ID))
}

type ending struct {
	api.ExecResult
	err error
}

// start runs a script that has no time limit, and returns once it has begun.
func (b box) start(t testing.TB, script string) <-chan ending {
	t.Helper()
	ended, ctx := make(chan ending, 1), within(t)
	go func() {
		result, err := b.daemon.Exec(ctx, b.ID, api.ExecRequest{Args: shell(": >/run/begun\n" + script), TimeoutSecs: new(0.0)})
		ended <- ending{result, err}
	}()
	b.sh(t, "until [ -e /run/begun ]; do sleep 0.1; done; rm /run/begun")
	return ended
}

// rounds is how often to repeat something: in full only in `make soak`.
func rounds(full int) int { return soakOr(full, 3) }
