package e2e

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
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
