package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

func (b box) history(t *testing.T) []api.HistoryEntry {
	entries, err := b.daemon.History(within(t), b.ID)
	require.NoError(t, err)
	return entries
}

func (b box) undo(t *testing.T, request api.UndoRequest) error {
	return failure(b.daemon.Undo(within(t), b.ID, request))
}

func (d *daemon) checkpointed(t *testing.T, budget api.Checkpoints) box {
	return d.spawnFrom(t, "python", api.ChildOptions{Checkpoints: &budget})[0]
}

func (b box) checkpoints(t *testing.T) (indexes []string) {
	for _, tag := range b.daemon.tagList(t) {
		if index, found := strings.CutPrefix(tag, "checkpoint-"+b.ID+"-"); found {
			indexes = append(indexes, index)
		}
	}
	return indexes
}

func TestUndoBringsBackADirectoryAndAServer(t *testing.T) {
	b := shared.checkpointed(t, 8)
	b.eval(t, `
import os, subprocess
os.makedirs('/srv/project'); open('/srv/project/notes', 'w').write('hours of work'); os.mkfifo('/run/asked')
server = subprocess.Popen('while read to </run/asked; do cat /srv/project/notes >$to; done', shell=True)`)
	b.sh(t, "rm -rf /srv/project; pkill -KILL -f '^/bin/sh -c while'")
	require.Equal(t, "(-9, False)", b.eval(t, "server.wait(), os.path.exists('/srv/project')"))
	require.NoError(t, b.undo(t, api.UndoRequest{Steps: 2}))
	require.Equal(t, "hours of work", b.sh(t, "mkfifo /run/told; echo /run/told >/run/asked; cat /run/told"))

	entries := b.history(t)
	require.Len(t, entries, 4)
	require.Equal(t, []any{false, true, true, false, 1}, []any{entries[0].Undone, entries[1].Undone, entries[2].Undone, entries[3].Undone, entries[3].After})
	require.Equal(t, "False", shared.childOf(t, *entries[2].Checkpoint).eval(t, "os.path.exists('/srv/project')"), "any point can be forked")
	earlier, err := shared.Sandbox(within(t), shared.ok(t, "fork", b.ID, "--at", "2"))
	require.Equal(t, "True", shared.own(t, []api.Sandbox{earlier}, err)[0].eval(t, "server.poll() is None"))
	b.kill(t)
	require.Empty(t, b.checkpoints(t))
	require.NoFileExists(t, filepath.Join(shared.dir, "history", b.ID))
}

func TestHistoryHasEachOutcomeAndOutlastsTheDaemon(t *testing.T) {
	testenv.NotInLab(t)
	d := newDaemon(t)
	b := d.one(t)
	b.execWith(t, api.ExecRequest{Args: api.Shell("exit 3")})
	b.tryEval(t, "1 / 0")
	b.execWith(t, api.ExecRequest{Args: []string{"sleep", "600"}, TimeoutSecs: new(0.2)})
	require.NoError(t, failure(d.StartProcess(within(t), b.ID, api.ProcessRequest{Args: []string{"echo", "un read"}})))
	require.NoError(t, failure(d.StartProcess(within(t), b.ID, api.ProcessRequest{Args: []string{"cat"}, Stdin: true})))
	repeated := func() { d.postWithKey(t, "key", "/v1/sandboxes/"+b.ID+"/eval", `{"code":"6 * 7"}`) }
	repeated()
	stray := filepath.Join(d.dir, "history", "sb-gone")
	require.NoError(t, os.WriteFile(stray, nil, 0o600))
	d.signal(t, syscall.SIGKILL)
	require.NoError(t, d.serve())
	repeated()

	eventually(t, "echo has ended", func() bool { return b.history(t)[3].ExitCode != nil })
	b.do(t, d.Pause)
	var seen []string
	for _, entry := range b.history(t) {
		seen = append(seen, strings.TrimSpace(fmt.Sprintf("%d %s %s: %s %s", entry.Index, entry.Kind, entry.Text, entry.Outcome, text(entry.Error))))
	}
	require.Equal(t, []string{
		"1 exec exit 3: failed", "2 eval 1 / 0: failed ZeroDivisionError: division by zero", "3 exec sleep 600: timed_out",
		"4 exec echo 'un read': ok", "5 exec cat: unfinished", "6 eval 6 * 7: ok",
	}, seen)
	require.Equal(t, "paused", b.refresh(t).State)
	require.NoFileExists(t, stray)
	require.ErrorContains(t, b.undo(t, api.UndoRequest{}), "had no checkpoints")
}

func TestCheckpointsAreThinnedAndTheLogIsATree(t *testing.T) {
	testenv.NotInLab(t)
	id := shared.ok(t, "fork", "--checkpoints=4")
	b := shared.own(t, []api.Sandbox{{ID: id}}, nil)[0]
	for value := range 6 {
		b.eval(t, fmt.Sprint("x = ", value+1))
	}
	require.Equal(t, []string{"1", "4", "5", "6"}, b.checkpoints(t))
	require.ErrorContains(t, b.undo(t, api.UndoRequest{Before: 2}), "thinned out")
	require.ErrorIs(t, b.undo(t, api.UndoRequest{Before: 99}), errdefs.NotFound)
	require.ErrorIs(t, b.undo(t, api.UndoRequest{Steps: 7}), errdefs.Conflict)

	shared.ok(t, "undo", id, "--before", "5")
	tag := b.branch(t)
	child := b.fork(t, 1)[0]
	require.Equal(t, "4", child.eval(t, "x"))
	shared.ok(t, "set", id, "--checkpoints=0")
	require.Empty(t, b.checkpoints(t))
	b.eval(t, "x = 7")
	require.NoError(t, failure(shared.Rollback(within(t), id, tag)))
	b.eval(t, "x # \x1b[2J")
	require.Equal(t, fmt.Sprintf(`%s  running, from python
○ 1 eval x = 1  (ok)
○ 2 eval x = 2  (ok)
○ 3 eval x = 3  (ok)
○ 4 eval x = 4  (ok, then saved as %s)
├─ %s  running, from python
│  ● 1 eval x  (ok)
├─ ○ 5 eval x = 5  (ok, undone)
│  ○ 6 eval x = 6  (ok, undone)
├─ ○ 7 eval x = 7  (ok, undone)
○ 8 eval x #  [2J  (ok)`, id, tag, child.ID), regexp.MustCompile(`, [\d.]+m?s`).ReplaceAllString(shared.ok(t, "log", id), ""))
}
