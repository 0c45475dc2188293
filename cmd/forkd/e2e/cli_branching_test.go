package e2e

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
)

// printedJSON runs forkd with --json, and decodes what it prints.
func printedJSON[Value any](t *testing.T, d *daemon, args ...string) (value Value) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(d.ok(t, append(args, "--json")...)), &value))
	return value
}

// exitsWith runs forkd, which must end with the status and name the cause.
func (d *daemon) exitsWith(t *testing.T, status int, cause string, args ...string) {
	t.Helper()
	result := d.forkd(args...)
	require.Equal(t, status, result.status, "%v: %s", args, result.stderr)
	require.Contains(t, result.stderr, cause, args)
}

func TestCommandLineBranching(t *testing.T) {
	testenv.NotInLab(t)
	d := newDaemon(t)
	id := d.ok(t, "fork", "--label", "team=a", "--ttl-secs", "9000", "--idle-pause-secs", "8000")
	eval := func(t *testing.T, id, code string) string { return d.ok(t, "eval", "--timeout-secs=0", id, code) }
	eval(t, id, "x = 1")

	t.Run("a fork inherits what is not given", func(t *testing.T) {
		heir := printedJSON[[]api.Sandbox](t, d, "fork", id)[0]
		require.Equal(t, id, text(heir.ForkedFrom))
		require.Equal(t, map[string]string{"team": "a"}, heir.Labels)
		require.Equal(t, new(8000.0), heir.IdlePauseSecs)
		require.Equal(t, "1", eval(t, heir.ID, "x"))

		other := printedJSON[[]api.Sandbox](t, d, "fork", id, "--label", "team=b", "--idle-pause-secs", "0")[0]
		require.Equal(t, map[string]string{"team": "b"}, other.Labels)
		require.Nil(t, other.IdlePauseSecs)
		d.ok(t, "kill", heir.ID, other.ID)
	})
	t.Run("set changes only what is given", func(t *testing.T) {
		changed := printedJSON[api.Sandbox](t, d, "set", id, "--ttl-secs", "0")
		require.Nil(t, changed.ExpiresAtUnix)
		require.Equal(t, new(8000.0), changed.IdlePauseSecs)
		require.Equal(t, map[string]string{"team": "a"}, changed.Labels)
		require.Equal(t, map[string]string{"k": "v"}, printedJSON[api.Sandbox](t, d, "set", id, "--label", "k=v").Labels)
		require.Empty(t, printedJSON[api.Sandbox](t, d, "set", id, "--clear-labels").Labels)
	})
	t.Run("branch and rollback", func(t *testing.T) {
		saved := printedJSON[api.Snapshot](t, d, "branch", id, "--tag", "one", "--label", "job=cli", "--ttl-secs", "9000")
		require.NotZero(t, saved.ExpiresAtUnix)
		eval(t, id, "x = 2")
		require.Equal(t, "two", d.ok(t, "snapshot", "--from-sandbox", id, "--live", "--no-wait", "--tag", "two", "--label", "job=cli"))
		require.Empty(t, d.ok(t, "rollback", id, "one"))
		require.Equal(t, "1", eval(t, id, "x"))
		eventually(t, "both are ready", func() bool { return strings.Count(d.ok(t, "images", "--label", "job=cli"), "ready") == 2 })
		require.Contains(t, d.ok(t, "snapshot-info", "two"), "python > one > two")
	})
	t.Run("pause and resume go on after a failure", func(t *testing.T) {
		d.exitsWith(t, 1, "sandbox absent not found", "pause", "absent", id)
		require.Empty(t, d.vmms())
		require.Equal(t, "running", printedJSON[[]api.Sandbox](t, d, "resume", id)[0].State)
		d.ok(t, "kill", id)
	})
	t.Run("layers", func(t *testing.T) {
		d.ok(t, "snapshot", "--from", "two", "--tag", "three", "--warm", "x += 1")
		d.exitsWith(t, 7, "nothing was saved", "snapshot-diff", "--from", "three", "--tag", "four", "--exec", "exit 7")
		require.Equal(t, "four", d.ok(t, "snapshot-diff", "--from", "three", "--tag", "four", "--exec", "echo noise; echo kept >/mark"))
		require.Empty(t, d.vmms())
		require.Equal(t, "flat", d.ok(t, "snapshot-compact", "--from", "four", "--to", "flat"))
		require.Zero(t, printedJSON[api.SnapshotDetail](t, d, "snapshot-info", "flat").ChainDepth)

		d.exitsWith(t, 1, "four", "rmi", "three")
		d.ok(t, "rmi", "--cascade", "three")
		require.ElementsMatch(t, []string{"one", "two"}, strings.Fields(d.ok(t, "rmi", "--label", "job=cli")))
		require.Equal(t, "[]", d.ok(t, "rmi", "--label", "job=cli", "--json"))
	})
	t.Run("workspace", func(t *testing.T) {
		first := d.ok(t, "workspace", "create", "desk", "--snapshot", "flat")
		eval(t, first, "x += 1")
		require.Equal(t, "ws-desk-state", d.ok(t, "workspace", "suspend", "desk", "--diff"))
		require.Regexp(t, `desk +suspended +flat`, d.ok(t, "workspace", "list"))
		require.Equal(t, `(4, 'kept\n')`, eval(t, d.ok(t, "workspace", "resume", "desk"), "x, open('/mark').read()"))
		d.ok(t, "workspace", "delete", "desk")
		require.Empty(t, d.vmms())
	})
}

func TestCommandLineBranchingMistakes(t *testing.T) {
	testenv.NotInLab(t)
	for line, cause := range map[string]string{
		"fork sb-1 --tag python":                  "either a sandbox's id or --tag",
		"fork --ttl-secs -1":                      "not a number of seconds",
		"run --idle-pause-secs NaN true":          "not a number of seconds",
		"branch sb-1 --mode fast":                 "not diff, full or live",
		"branch sb-1 --label bare":                "not key=value",
		"set sb-1":                                "at least one of the flags",
		"snapshot --tag t --live":                 "need --from-sandbox",
		"snapshot --from-sandbox sb-1 --warm x=1": "takes no --warm",
		"rmi":                     "either tags or --label",
		"rmi python --label a=b":  "either tags or --label",
		"pack":                    "one tag",
		"pack python -o - --json": "standard output",
		"workspace lsit":          "unknown command",
	} {
		shared.exitsWith(t, 2, cause, strings.Fields(line)...)
	}
	for line, cause := range map[string]string{
		"fork absent": "sandbox absent not found",
		"snapshot-diff --from python --tag python --exec true": "already exists",
		"pack ../python":   "is not 1 to 64 letters",
		"pack python -o .": "not a regular file",
		"unpack .":         "is a directory",
	} {
		shared.exitsWith(t, 1, cause, strings.Fields(line)...)
	}
}

func TestCommandLineKeepsWhatABadPackWouldReplace(t *testing.T) {
	testenv.NotInLab(t)
	dir := t.TempDir()
	path := filepath.Join(dir, "old")
	require.NoError(t, os.WriteFile(path, []byte("these words are no pack at all"), 0o600))
	breaksOff := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "1000")
		_, _ = io.WriteString(w, "the start")
	}))
	defer breaksOff.Close()

	shared.exitsWith(t, 1, "broke off", "pack", "python", "-o", path, "--daemon-url", breaksOff.URL)
	shared.exitsWith(t, 1, "snapshot absent not found", "pack", "absent", "-o", path)
	require.Len(t, entries(t, dir), 1)
	kept, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, "these words are no pack at all", string(kept))

	shared.exitsWith(t, 1, "not a pack", "unpack", path, "--force")
	shared.exitsWith(t, 1, "not a pack", "unpack", path, "--force", "--tag", "python")
	require.Regexp(t, `python +ready`, shared.ok(t, "images"))
}

func TestCommandLinePacks(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	d, dir := newDaemon(t), t.TempDir()
	save := func(word string) {
		d.ok(t, "snapshot", "--from", "python", "--tag", "app", "--run", "echo "+word+" >/mark", "--label", "word="+word)
	}
	mark := func(tag string) string { return d.ok(t, "run", "--tag", tag, "--timeout-secs=0", "cat", "/mark") }
	save("packed")
	packing := d.command("pack", "--tag", "app")
	packing.Dir = dir
	require.NoError(t, packing.Run())
	path := filepath.Join(dir, "app.forkd-snapshot.tar.zst")

	d.exitsWith(t, 1, "app", "unpack", path)
	d.ok(t, "rmi", "app")
	save("newer")
	stream := d.forkd("pack", "app", "-o", "-").stdout
	require.Contains(t, d.forkdWithInput(stream[:len(stream)/2], "unpack", "-", "--force").stderr, "truncated")
	require.Equal(t, "newer", mark("app"))

	require.Equal(t, "app", d.ok(t, "unpack", path, "--force"))
	require.Equal(t, "packed", mark("app"))
	require.Contains(t, d.ok(t, "images"), "word=packed")
	require.Equal(t, outcome{stdout: "copy\n"}, d.forkdWithInput(stream, "unpack", "-", "--tag", "copy"))
	require.Equal(t, "newer", mark("copy"))
	require.Len(t, printedJSON[[]api.Snapshot](t, d, "images"), 3)
}

func TestCommandLineRestart(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	b := shared.one(t)
	b.eval(t, "x = 1")
	b.sh(t, "echo kept >/mark; sync")
	require.Equal(t, "running", printedJSON[api.Sandbox](t, shared, "restart", b.ID).State)
	require.Equal(t, `(False, 'kept\n')`, b.eval(t, "'x' in globals(), open('/mark').read()"))
}
