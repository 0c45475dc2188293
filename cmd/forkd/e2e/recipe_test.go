package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
)

// buildApp makes "app", whose recipe has two stages besides that of the default snapshot.
func (d *daemon) buildApp(t testing.TB) {
	for _, request := range []api.SnapshotRequest{
		{Tag: "warmed", From: "python", User: "user", Warm: "first = 20; import random; random.seed(0)"},
		{
			Tag: "app", From: "warmed", Workdir: "/srv/app", Env: map[string]string{"WORD": "served"}, Warm: "answer = first + 22",
			Start: `echo $WORD >/dev/shm/word; exec sleep infinity`, Ready: "test -s /dev/shm/word",
		},
	} {
		require.NoError(t, failure(d.CreateSnapshot(within(t), request)))
	}
}

func (b box) requireApp(t testing.TB) {
	t.Helper()
	require.Equal(t, "(42, '/srv/app', True)", b.eval(t, "import os; answer, os.getcwd(), os.getuid() > 0"))
	require.Equal(t, "served 1", b.sh(t, "echo $(cat /dev/shm/word; grep -lx sleep /proc/[0-9]*/comm | wc -l)"))
}

func TestTheRecipeHasItsUserAndAColdSpawnRunsIt(t *testing.T) {
	testenv.NotInLab(t)
	d := newDaemon(t)
	d.buildApp(t)
	warm := d.childOf(t, "app")
	warm.requireApp(t)
	warm.eval(t, "open('made', 'w').close()")
	require.Equal(t, "user /srv/app user", warm.sh(t, "echo $(whoami) $PWD $(stat -c %U made)"))

	cold := d.boot(t, "app")
	cold.requireApp(t)
	require.Equal(t, "False", cold.eval(t, "random.random() == random.Random(0).random()"))
}
