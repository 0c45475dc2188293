package e2e

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

// box is a sandbox under test.
type box struct {
	api.Sandbox
	daemon *daemon
}

// own kills the shared daemon's sandboxes when the test ends. Other daemons end with their test.
func (d *daemon) own(t *testing.T, sandboxes []api.Sandbox, err error) []box {
	t.Helper()
	require.NoError(t, err)
	boxes := make([]box, len(sandboxes))
	for i, sandbox := range sandboxes {
		boxes[i] = box{sandbox, d}
		if d == shared {
			t.Cleanup(func() {
				if err := d.Kill(context.Background(), sandbox.ID); !errors.Is(err, errdefs.NotFound) {
					require.NoError(t, err)
				}
			})
		}
	}
	return boxes
}

func (d *daemon) spawnFrom(t *testing.T, tag string, options api.ChildOptions) []box {
	t.Helper()
	sandboxes, err := d.Spawn(within(t), api.SpawnRequest{SnapshotTag: tag, ChildOptions: options})
	return d.own(t, sandboxes, err)
}

func (d *daemon) spawn(t *testing.T, n int) []box {
	t.Helper()
	boxes := d.spawnFrom(t, "python", api.ChildOptions{N: &n})
	require.Len(t, boxes, n)
	return boxes
}

func (d *daemon) one(t *testing.T) box { return d.spawn(t, 1)[0] }

func (b box) execWith(t *testing.T, request api.ExecRequest) api.ExecResult {
	t.Helper()
	if request.TimeoutSecs == nil {
		request.TimeoutSecs = new(patience.Seconds())
	}
	result, err := b.daemon.Exec(within(t), b.ID, request)
	require.NoError(t, err)
	return result
}

func shell(script string) []string { return []string{"bash", "-c", script} }

func (b box) try(t *testing.T, script string) api.ExecResult {
	t.Helper()
	return b.execWith(t, api.ExecRequest{Args: shell(script)})
}

// sh runs a script that must succeed, and returns its output.
func (b box) sh(t *testing.T, script string) string {
	t.Helper()
	result := b.try(t, "set -e -o pipefail\n"+script)
	require.Zero(t, result.ExitCode, "%s\n%+v", script, result)
	return strings.TrimSpace(result.Stdout)
}

func (b box) evalFor(t *testing.T, seconds float64, code string) api.EvalResult {
	t.Helper()
	result, err := b.daemon.Eval(within(t), b.ID, api.EvalRequest{Code: code, TimeoutSecs: &seconds})
	require.NoError(t, err)
	return result
}

func (b box) tryEval(t *testing.T, code string) api.EvalResult {
	t.Helper()
	return b.evalFor(t, patience.Seconds(), code)
}

// eval runs code that must succeed, and returns its result, or "" for none.
func (b box) eval(t *testing.T, code string) string {
	t.Helper()
	result := b.tryEval(t, code)
	require.Empty(t, text(result.Error), text(result.Traceback))
	return text(result.Result)
}

func (b box) refresh(t *testing.T) api.Sandbox {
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
