package daemontest

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/engine/enginetest"
	"github.com/forkd/forkd/core/errdefs"
)

// Gone is the State of a sandbox that is not found.
const Gone = "gone"

// Box is a sandbox as it was first described. Its methods fail the test on an error.
type Box struct {
	api.Sandbox
	caller *Caller
}

func (b Box) t() testing.TB { return b.caller.daemon.t }

func (b Box) call(method func(context.Context, string) (api.Sandbox, error)) api.Sandbox {
	b.t().Helper()
	described, err := method(b.t().Context(), b.ID)
	require.NoError(b.t(), err)
	return described
}

// Info describes it as it is now.
func (b Box) Info() api.Sandbox { b.t().Helper(); return b.call(b.caller.Sandbox) }

// Pause pauses it.
func (b Box) Pause() api.Sandbox { b.t().Helper(); return b.call(b.caller.Pause) }

// Resume wakes it.
func (b Box) Resume() api.Sandbox { b.t().Helper(); return b.call(b.caller.Resume) }

// Restart boots it from its disk.
func (b Box) Restart() api.Sandbox { b.t().Helper(); return b.call(b.caller.Restart) }

// Rollback takes it back to a snapshot.
func (b Box) Rollback(tag string) api.Sandbox {
	b.t().Helper()
	return b.call(func(ctx context.Context, id string) (api.Sandbox, error) { return b.caller.Rollback(ctx, id, tag) })
}

// Update changes its settings.
func (b Box) Update(patch api.SandboxPatch) api.Sandbox {
	b.t().Helper()
	return b.call(func(ctx context.Context, id string) (api.Sandbox, error) { return b.caller.Update(ctx, id, patch) })
}

// State is "running", "paused", "failed" or Gone.
func (b Box) State() string {
	b.t().Helper()
	described, err := b.caller.Sandbox(b.t().Context(), b.ID)
	if errors.Is(err, errdefs.NotFound) {
		return Gone
	}
	require.NoError(b.t(), err)
	return described.State
}

// VM returns the one that it runs in now.
func (b Box) VM() *enginetest.VM {
	b.t().Helper()
	pid := b.Info().Pid
	require.NotNil(b.t(), pid, "%s has no VM", b.ID)
	return b.caller.daemon.VM(*pid)
}

// Sh runs a script that must succeed, with no time limit, and returns its trimmed output.
func (b Box) Sh(script string) string {
	b.t().Helper()
	result, err := b.caller.Exec(b.t().Context(), b.ID, api.ExecRequest{Args: []string{"sh", "-c", script}, TimeoutSecs: new(0.0)})
	require.NoError(b.t(), err)
	require.Zero(b.t(), result.ExitCode, "%s: %s", script, result.Stderr)
	return strings.TrimSpace(result.Stdout)
}

// Eval runs code, and returns the repr of its value, or what it raised, or "".
func (b Box) Eval(code string) string {
	b.t().Helper()
	result, err := b.caller.Eval(b.t().Context(), b.ID, api.EvalRequest{Code: code})
	require.NoError(b.t(), err)
	if result.Error != nil {
		return *result.Error
	} else if result.Result != nil {
		return *result.Result
	}
	return ""
}

// Fork makes one child. It takes at most one set of options.
func (b Box) Fork(options ...api.ChildOptions) Box {
	b.t().Helper()
	return b.caller.Boxes(b.caller.Fork(b.t().Context(), b.ID, append(options, api.ChildOptions{})[0]))[0]
}

// Branch saves it under a tag.
func (b Box) Branch(tag string) api.Snapshot {
	b.t().Helper()
	saved, err := b.caller.Branch(b.t().Context(), b.ID, api.BranchRequest{Tag: tag})
	require.NoError(b.t(), err)
	return saved
}

// Kill ends it.
func (b Box) Kill() {
	b.t().Helper()
	require.NoError(b.t(), b.caller.Kill(b.t().Context(), b.ID))
}
