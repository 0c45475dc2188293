package e2e

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

type explored struct {
	client.Explored
	Branches map[int]string
}

func (e explored) outcomes() (all []string) {
	for _, attempt := range e.Attempts {
		all = append(all, attempt.Outcome)
	}
	return all
}

func (d *daemon) explore(t *testing.T, status int, args ...string) (result explored) {
	done := d.forkd(append([]string{"explore", "--json"}, args...)...)
	require.Equal(t, status, done.status, "%+v", done)
	require.NoError(t, json.Unmarshal([]byte(done.stdout), &result))
	require.Empty(t, d.tentative(t))
	return result
}

func (d *daemon) tentative(t *testing.T) (ids []string) {
	sandboxes, err := d.Sandboxes(within(t))
	require.NoError(t, err)
	for _, sandbox := range sandboxes {
		if sandbox.Tentative {
			ids = append(ids, sandbox.ID)
		}
	}
	return ids
}

func TestASandboxBecomesItsBestFork(t *testing.T) {
	b := shared.checkpointed(t, 4)
	b.eval(t, "kept = 'in memory'")
	result := shared.explore(t, 0, b.ID, "-w", "/srv", "--score", "cat score",
		"-c", "echo 9 >score; echo broken >&2; exit 1", "-c", "echo 5 >score; : >first", "-c", "echo 5 >score; : >second")
	require.Equal(t, []string{"failed", "scored", "scored"}, result.outcomes())
	require.Equal(t, []any{1, "broken\n", "the command exited with 1"}, []any{*result.Winner, result.Attempts[0].Output, result.Attempts[0].Error})
	const look = "import os; kept, sorted(os.listdir('/srv')), os.uname().nodename"
	require.Equal(t, "('in memory', ['first', 'score'], '"+b.ID+"')", b.eval(t, look))
	require.NoError(t, b.undo(t, api.UndoRequest{Steps: 2}))
	require.Equal(t, "('in memory', [], '"+b.ID+"')", b.eval(t, look))
}

func TestExploringStopsEarlyAndLeavesNothing(t *testing.T) {
	testenv.NotInLab(t)
	b := shared.one(t)
	result := shared.explore(t, 1, b.ID, "--timeout-secs", "1", "-c", ": >/srv/a; sleep 600")
	require.Equal(t, []string{"timed_out"}, result.outcomes())
	result = shared.explore(t, 0, b.ID, "--dry-run", "--good-enough", "1", "--concurrency", "2", "-c", "sleep 600", "-c", ": >/srv/b", "-c", "sleep 600")
	require.Equal(t, []string{"stopped", "scored", "stopped"}, result.outcomes())
	require.Equal(t, []any{"", uint64(0)}, []any{b.sh(t, "ls /srv"), b.refresh(t).Epoch})

	require.NoError(t, failure(shared.Fork(within(t), b.ID, api.ChildOptions{Tentative: true, LeaseSecs: new(0.2)})))
	eventually(t, "the child of a caller that died is gone", func() bool { return len(shared.tentative(t)) == 0 })
	require.ErrorIs(t, failure(shared.Adopt(within(t), b.ID, b.ID)), errdefs.Invalid)
	require.ErrorIs(t, failure(shared.Adopt(within(t), b.ID, "sb-none")), errdefs.NotFound)
}

func TestOnlyTheWinnerGetsItsVolumesAndNetworkBack(t *testing.T) {
	testenv.NotInLab(t)
	mount := shared.newVolume(t)
	b := shared.mounting(t, 1, mount)[0]
	b.eval(t, "import os; opened = os.open('"+mount.Path+"/log', os.O_WRONLY | os.O_CREAT | os.O_APPEND)")
	result, err := shared.Explore(within(t), b.ID, client.Exploration{Count: 1, Try: func(ctx context.Context, _ int, id string) (float64, string, error) {
		child, err := shared.Sandbox(ctx, id)
		assert.Equal(t, []string{}, child.Network.Allow)
		for _, code := range []string{"os.write(opened, b'child')", "open('" + mount.Path + "/new', 'w')"} {
			reply, _ := shared.Eval(ctx, id, api.EvalRequest{Code: code})
			assert.Contains(t, text(reply.Error), "Read-only file system", code)
		}
		return 1, "", err
	}})
	require.NoError(t, err)
	require.Equal(t, 0, *result.Winner)
	b.sh(t, "printf winner >>"+mount.Path+"/log")
	require.Equal(t, "winner", shared.volumeText(t, mount, "log"))
	require.Nil(t, b.refresh(t).Network.Allow)
}

func shellInDir(t *testing.T) (dir string, sh func(script string) string) {
	dir = t.TempDir()
	return dir, func(script string) string {
		cmd := exec.Command("sh", "-ec", script)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "GIT_CONFIG_GLOBAL=/dev/null")
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return strings.TrimSpace(string(output))
	}
}

func TestEachAttemptInARepositoryComesBackAsABranch(t *testing.T) {
	testenv.RequireVMs(t)
	if testenv.InLab() {
		t.Skip("what it adds to the other tests of exploring is on the client's side")
	}
	dir, sh := shellInDir(t)
	require.Contains(t, shared.forkd("explore", "--repo", dir, "--", "true").stderr, "not a git repository")
	sh(`git init -q; mkdir sub; echo old >gone; echo secret >.env; echo .env >.gitignore; git add -A
git -c user.name=a -c user.email=a@example.com commit -qm first; echo draft >'sub/not yet'`)
	const state = "git status --porcelain; git rev-parse HEAD; cksum gone"
	before := sh(state)

	result := shared.explore(t, 0, "--repo", filepath.Join(dir, "sub"), "--repo-path", "/srv/copy", "-n", "2", "--check", "test $FORKD_ATTEMPT$PWD = 1/srv/copy", "--", "sh", "-ec",
		`test ! -e .env; rm gone; ln -s sub link; printf '\0%s' $FORKD_ATTEMPT >tool; chmod +x tool; cat 'sub/not yet'`)
	require.Equal(t, []any{1, "draft\n", "the check exited with 1"}, []any{*result.Winner, result.Attempts[1].Output, result.Attempts[0].Error})
	for index, content := range []string{"\x000", "\x001"} {
		branch := result.Branches[index]
		require.Equal(t, content, sh("git show "+branch+":tool"))
		require.Equal(t, "delete mode 100644 gone\n create mode 120000 link\n create mode 100755 tool", sh("git diff --summary "+branch+"^ "+branch))
	}
	require.Equal(t, before, sh("git fsck --no-dangling; "+state))
}
