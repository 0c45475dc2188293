package e2e

import (
	"bufio"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// writeFiles returns a new directory that has them.
func writeFiles(t testing.TB, files map[string]string) string {
	dir := t.TempDir()
	for name, content := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	return dir
}

var stepLine = regexp.MustCompile(`(?m)^=> \[[^]]*\d+/\d+\] .*?( \(cached\))?$`)

// stepsIn has a letter for each step in a log: c if it was cached, and d if it was done.
func stepsIn(log string) (letters string) {
	for _, match := range stepLine.FindAllStringSubmatch(log, -1) {
		letters += map[bool]string{true: "d", false: "c"}[match[1] == ""]
	}
	return letters
}

const appTemplate = `tag: app
from: python
workdir: /srv/app
env: {WORD: built}
steps:
  - run: echo $WORD in $PWD | tee log; cat /proc/sys/kernel/random/uuid >stamp
  - copy: {from: src, to: ., owner: user}
  - run: . ./check
warm: table = open('/srv/app/data').read()
start: echo serving; echo $$ >/tmp/pid; exec sleep 9999
ready: test -s /tmp/pid
`

func TestTemplateRepeatsOnlyWhatChanged(t *testing.T) {
	testenv.NotInLab(t)
	d := newDaemon(t)
	project := writeFiles(t, map[string]string{
		"forkd.yaml": appTemplate, ".forkdignore": "**/*.key", "src/data": "one", "src/secret.key": "", "src/check": "printf 'not \\033[2Jyet\\a\\n'; exit 3",
	})
	change := func(name, content string) {
		require.NoError(t, os.WriteFile(filepath.Join(project, name), []byte(content), 0o644))
	}
	build := func(args ...string) outcome { return d.remote(t).forkd(append([]string{"build", project}, args...)...) }

	failed := build()
	require.Equal(t, []any{1, "ddd"}, []any{failed.status, stepsIn(failed.stderr)}, failed.stderr)
	require.Contains(t, failed.stderr, "built in /srv/app\n")
	require.Contains(t, failed.stderr, `the command ". ./check" failed with status 3`)
	require.NotRegexp(t, "[\x1b\a]", failed.stderr)
	require.Equal(t, []string{"python"}, d.tags(t))

	// Its finished steps outlast the daemon.
	d.signal(t, syscall.SIGKILL)
	require.NoError(t, d.serve())
	change("src/check", "true")
	mended := build()
	require.Equal(t, []any{"app\n", "cdd"}, []any{mended.stdout, stepsIn(mended.stderr)}, mended.stderr)
	require.Contains(t, mended.stderr, "serving\n")
	child := d.childOf(t, "app")
	require.Equal(t, "built check data log stamp user sleep", child.sh(t, "echo $WORD * $(stat -c %U data) $(</proc/$(</tmp/pid)/comm)"))
	require.Equal(t, "('one', '/srv/app')", child.eval(t, "import os; table, os.getcwd()"))
	stamp := child.filesAs("").get(t, "stamp")
	child.kill(t)

	change("src/secret.key", "ignored")
	change("src/data", "one")
	require.Contains(t, build().stderr, "app is up to date")
	require.Len(t, entries(t, d.dir+"/layers"), 1+3+1, "those of the failed build are gone")

	if testenv.All() {
		change("forkd.yaml", strings.Replace(appTemplate, "table = ", "table = 2 * ", 1))
		require.Equal(t, "ccc", stepsIn(build().stderr))
		require.Equal(t, "ddd", stepsIn(build("--no-cache").stderr))
		child = d.childOf(t, "app")
		require.Equal(t, "'oneone'", child.eval(t, "table"))
		require.NotEqual(t, stamp, child.filesAs("").get(t, "stamp"))
		child.kill(t)
	}
	d.ok(t, "rmi", "app")
	require.Len(t, entries(t, d.dir+"/layers"), 1)
	require.Len(t, entries(t, d.dir+"/snapshots"), 1)
}

func TestBuildOutlivesItsClientUntilItIsDeleted(t *testing.T) {
	testenv.NotInLab(t)
	project := writeFiles(t, map[string]string{"forkd.json": `{"tag": "endless", "from": "python", "run": "echo begun é; sleep 9999"}`})
	shared.ownSnapshot(t, "endless")
	client := shared.remote(t).command("build", project)
	stderr, err := client.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, client.Start())
	lines := bufio.NewScanner(stderr)
	for lines.Scan() && lines.Text() != "begun é" {
		t.Log(lines.Text())
	}
	require.NoError(t, client.Process.Signal(os.Interrupt))
	require.True(t, lines.Scan())
	require.Contains(t, lines.Text(), "the build carries on")
	require.EqualError(t, client.Wait(), "exit status 130")

	const build = "POST /v1/snapshots"
	shared.requireRefusals(t, []refusal{
		{build, `{"tag":"endless","from":"python","reuse":true}`, 409, "still being written"},
		{"GET /v1/snapshots/endless/log?offset=99999", ``, 400, "offset"},
	})
	joined, _ := shared.request(t, shared.token(), build, strings.NewReader(`{"tag":"endless","from":"python","run":["echo begun é; sleep 9999"],"reuse":true,"wait":false}`))
	require.Equal(t, 202, joined.StatusCode)

	shared.ok(t, "rmi", "endless")
	require.NotContains(t, shared.tags(t), "endless")
	_, log := shared.request(t, shared.token(), "GET /v1/snapshots/endless/log?offset=3", nil)
	var first, last api.BuildEvent
	events := json.NewDecoder(strings.NewReader(log))
	require.NoError(t, errors.Join(events.Decode(&first), events.Decode(&last)))
	require.Equal(t, api.BuildEvent{Type: "log", Text: "[1/1] run echo begun é; sleep 9999\nbegun é\n", Offset: 48}, first)
	require.Equal(t, api.BuildEvent{Type: "error", Code: errdefs.Conflict, Error: "the build was stopped, because snapshot endless was deleted"}, last)
}

func TestShippedTemplatesAreBuiltOnFirstUse(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	d := newTenantDaemon(t)
	t.Run("python-data, once for all tenants", func(t *testing.T) {
		one, two := d.newTenant(t, "one", api.Quota{}), d.newTenant(t, "two", api.Quota{})
		var spawns errgroup.Group
		for range 2 {
			spawns.Go(func() error { return failure(one.Spawn(t.Context(), api.SpawnRequest{SnapshotTag: "python-data"})) })
		}
		require.NoError(t, spawns.Wait())
		require.Equal(t, []string{"python", "python-data"}, two.tagList(t))
		var log strings.Builder
		_, err := d.FollowBuild(within(t), "python-data", &log)
		require.NoError(t, err)
		require.Equal(t, 1, strings.Count(log.String(), "booting"), log.String())
		chart := "import io; png = io.BytesIO(); pd.Series([1, 2]).plot(); plt.savefig(png); plt.close(); PIL.Image.open(png).size"
		require.Equal(t, "(640, 480)", d.childOf(t, "python-data").eval(t, chart))
	})
	t.Run("coding-agent, as the base of another", func(t *testing.T) {
		_, err := d.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: "mine", From: "coding-agent"})
		require.NoError(t, err)
		script := `echo 'int main() { return 0; }' >a.c; cc a.c; ./a.out; git init -q; git add a.c; git commit -qm first; echo $(whoami) $PWD $(rg -l main -t c </dev/null .) $(fd -e c)`
		require.Equal(t, "user /workspace ./a.c a.c", d.childOf(t, "mine").sh(t, script))
	})
}
