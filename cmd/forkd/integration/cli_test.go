package integration

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

func TestCommandLineForksAndSettings(t *testing.T) {
	t.Parallel()
	c := newTerminal(t)
	id := c.ok("fork", "--label", "team=a", "--ttl-secs", "9000", "--idle-pause-secs", "8000")
	c.ok("eval", id, "x = 1")

	heir := printedJSON[[]api.Sandbox](c, "fork", id)[0]
	assert.Equal(t, []any{id, map[string]string{"team": "a"}, new(8000.0)}, []any{text(heir.ForkedFrom), heir.Labels, heir.IdlePauseSecs})
	assert.Equal(t, "1", c.ok("eval", heir.ID, "x"))
	other := printedJSON[[]api.Sandbox](c, "fork", id, "--label", "team=b", "--idle-pause-secs", "0")[0]
	assert.Equal(t, map[string]string{"team": "b"}, other.Labels)
	assert.Nil(t, other.IdlePauseSecs)
	c.ok("kill", heir.ID, other.ID)

	changed := printedJSON[api.Sandbox](c, "set", id, "--ttl-secs", "0")
	assert.Equal(t, []any{(*float64)(nil), new(8000.0), heir.Labels}, []any{changed.ExpiresAtUnix, changed.IdlePauseSecs, changed.Labels})
	assert.Equal(t, map[string]string{"k": "v"}, printedJSON[api.Sandbox](c, "set", id, "--label", "k=v").Labels)
	assert.Empty(t, printedJSON[api.Sandbox](c, "set", id, "--clear-labels").Labels)

	c.exitsWith(1, "sandbox absent not found", "pause", "absent", id)
	assert.Empty(t, c.VMs(), "it goes on after a failure")
	assert.Equal(t, "running", printedJSON[[]api.Sandbox](c, "resume", id)[0].State)

	b := c.Box(id)
	b.Sh("echo kept >/mark")
	assert.Equal(t, "running", printedJSON[api.Sandbox](c, "restart", id).State)
	assert.Contains(t, b.Eval("x"), "NameError")
	assert.Equal(t, "kept", b.Sh("cat /mark"))
}

func TestCommandLineBranching(t *testing.T) {
	t.Parallel()
	c := newTerminal(t)
	b := c.Start()
	b.Eval("x = 1")
	assert.NotZero(t, printedJSON[api.Snapshot](c, "branch", b.ID, "--tag", "one", "--label", "job=cli", "--ttl-secs", "9000").ExpiresAtUnix)
	b.Eval("x = 2")
	assert.Equal(t, "two", c.ok("snapshot", "--from-sandbox", b.ID, "--live", "--no-wait", "--tag", "two", "--label", "job=cli"))
	assert.Empty(t, c.ok("rollback", b.ID, "one"))
	assert.Equal(t, "1", b.Eval("x"))
	c.Eventually(func(collect *assert.CollectT) { assert.NoError(collect, failure(c.SnapshotInfo(t.Context(), "two"))) })
	assert.Equal(t, 2, strings.Count(c.ok("images", "--label", "job=cli"), "ready"))
	assert.Contains(t, c.ok("snapshot-info", "two"), "python > one > two")
	b.Kill()

	c.ok("snapshot", "--from", "two", "--tag", "three", "--warm", "x += 1")
	c.exitsWith(7, "nothing was saved", "snapshot-diff", "--from", "three", "--tag", "four", "--exec", "exit 7")
	assert.Equal(t, "four", c.ok("snapshot-diff", "--from", "three", "--tag", "four", "--exec", "echo noise; echo kept >/mark"))
	assert.Empty(t, c.VMs())
	assert.Equal(t, "flat", c.ok("snapshot-compact", "--from", "four", "--to", "flat"))
	assert.Zero(t, printedJSON[api.SnapshotDetail](c, "snapshot-info", "flat").ChainDepth)
	c.exitsWith(1, "four", "rmi", "three")
	c.ok("rmi", "--cascade", "three")
	assert.ElementsMatch(t, []string{"one", "two"}, strings.Fields(c.ok("rmi", "--label", "job=cli")))
	assert.Equal(t, "[]", c.ok("rmi", "--label", "job=cli", "--json"))

	c.Box(c.ok("workspace", "create", "desk", "--snapshot", "flat")).Eval("x += 1")
	assert.Equal(t, "ws-desk-state", c.ok("workspace", "suspend", "desk", "--diff"))
	assert.Regexp(t, `desk +suspended +flat`, c.ok("workspace", "list"))
	resumed := c.Box(c.ok("workspace", "resume", "desk"))
	assert.Equal(t, []string{"4", "kept"}, []string{resumed.Eval("x"), resumed.Sh("cat /mark")})
	c.ok("workspace", "delete", "desk")
	assert.Empty(t, c.VMs())
	assert.Equal(t, "[]", c.ok("workspace", "list", "--json"))
}

func TestCommandLineMistakes(t *testing.T) {
	t.Parallel()
	c := newTerminal(t)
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
		"pool python many":        "many",
	} {
		c.exitsWith(2, cause, strings.Fields(line)...)
	}
	for line, cause := range map[string]string{
		"fork sb-absent": "sandbox sb-absent not found",
		"snapshot-diff --from python --tag python --exec true": "already exists",
		"pack ../python":   "is not 1 to 64 letters",
		"pack python -o .": "not a regular file",
		"unpack .":         "is a directory",
	} {
		c.exitsWith(1, cause, strings.Fields(line)...)
	}
}

func TestCommandLineKeepsWhatABadPackWouldReplace(t *testing.T) {
	t.Parallel()
	c, dir := newTerminal(t), t.TempDir()
	path := filepath.Join(dir, "old")
	require.NoError(t, os.WriteFile(path, []byte("these words are no pack at all"), 0o600))
	breaksOff := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "1000")
		_, _ = io.WriteString(w, "the start")
	}))
	defer breaksOff.Close()

	c.exitsWith(1, "broke off", "pack", "python", "-o", path, "--daemon-url", breaksOff.URL)
	c.exitsWith(1, "snapshot absent not found", "pack", "absent", "-o", path)
	left, listErr := os.ReadDir(dir)
	kept, readErr := os.ReadFile(path)
	require.NoError(t, errors.Join(listErr, readErr))
	assert.Len(t, left, 1)
	assert.Equal(t, "these words are no pack at all", string(kept))

	c.exitsWith(1, "not a pack", "unpack", path, "--force")
	c.exitsWith(1, "not a pack", "unpack", path, "--force", "--tag", "python")
	assert.Regexp(t, `python +ready`, c.ok("images"))
}

func TestCommandLinePacks(t *testing.T) {
	t.Parallel()
	const path = "app.forkd-snapshot.tar.zst"
	c := newTerminal(t)
	save := func(word string) {
		c.ok("snapshot", "--from", "python", "--tag", "app", "--run", "noise 300000 >/noise; echo "+word+" >/mark", "--label", "word="+word)
	}
	mark := func(tag string) string { return c.ok("run", "--tag", tag, "--timeout-secs=0", "cat", "/mark") }
	save("packed")
	c.ok("pack", "--tag", "app")
	c.exitsWith(1, "already exists", "unpack", path)
	c.ok("rmi", "app")
	save("newer")
	piped := c.forkd("", "pack", "app", "-o", "-").stdout
	assert.Contains(t, c.forkd(piped[:len(piped)/2], "unpack", "-", "--force").stderr, "truncated")
	assert.Equal(t, "newer", mark("app"))

	assert.Equal(t, "app", c.ok("unpack", path, "--force"))
	assert.Equal(t, "packed", mark("app"))
	assert.Contains(t, c.ok("images"), "word=packed")
	assert.Equal(t, printed{stdout: "copy\n"}, c.forkd(piped, "unpack", "-", "--tag", "copy"))
	assert.Equal(t, "newer", mark("copy"))
	assert.Len(t, printedJSON[[]api.Snapshot](c, "images"), 3)
}

func TestCommandLineTenants(t *testing.T) {
	t.Parallel()
	c := newTerminal(t)
	user := c.withToken(c.ok("tenant", "create", "acme", "--max-sandboxes", "0", "--max-cpu", "1.5", "--deny", "*.test"))
	user.exitsWith(1, "max_sandboxes is 0", "fork", "--wait-secs", "1000")
	user.exitsWith(1, "administrator alone", "tenant", "list")
	c.exitsWith(2, "fraction", "tenant", "set", "acme", "--max-sandboxes", "1.5")
	c.ok("tenant", "set", "acme", "--max-sandboxes", "none", "--max-memory-mib", "600")
	assert.Equal(t, "hello", user.ok("run", "--wait-secs", "60", "--", "echo", "hello"))
	assert.Regexp(t, `acme +0 +0 +0 +0/600 +0/1.5 `, c.ok("tenant", "ls"))
	assert.Contains(t, user.ok("capacity"), "quota: unlimited sandboxes, 600 MiB of memory")
	c.ok("tenant", "set", "acme", "--max-disk-mib", "7")
	assert.Regexp(t, `acme .* 0/7\b`, c.ok("tenant", "ls"))

	c.Start().Branch("offered")
	assert.NotContains(t, user.ok("images"), "offered")
	c.ok("tenant", "share", "offered")
	assert.Contains(t, user.ok("images"), "offered")

	rotated := c.withToken(c.ok("tenant", "rotate", "acme"))
	user.exitsWith(1, "token is wrong", "ls")
	rotated.ok("ls")
	c.ok("tenant", "revoke", "acme", strings.Fields(c.ok("tenant", "tokens", "acme"))[2])
	rotated.exitsWith(1, "token is wrong", "ls")
	c.ok("tenant", "delete", "acme")
	assert.Equal(t, "[]", c.ok("tenant", "list", "--json"))
}

func TestCommandLineShowsTheLogAsATree(t *testing.T) {
	t.Parallel()
	c := newTerminal(t)
	b := c.Box(c.ok("fork", "--checkpoints=4"))
	for value := range 6 {
		b.Eval(fmt.Sprint("x = ", value+1))
	}
	c.ok("undo", b.ID, "--before", "5")
	b.Branch("saved")
	child := b.Fork()
	assert.Equal(t, "4", child.Eval("x"))
	c.ok("set", b.ID, "--checkpoints=0")
	assert.Empty(t, checkpoints(t, c.daemon, b))
	b.Eval("x = 7")
	b.Rollback("saved")
	b.Eval("'\x1b[2J'")
	assert.Equal(t, fmt.Sprintf(`%s  running, from python
○ 1 eval x = 1  (ok)
○ 2 eval x = 2  (ok)
○ 3 eval x = 3  (ok)
○ 4 eval x = 4  (ok, then saved as saved)
├─ %s  running, from python
│  ● 1 eval x  (ok)
├─ ○ 5 eval x = 5  (ok, undone)
│  ○ 6 eval x = 6  (ok, undone)
├─ ○ 7 eval x = 7  (ok, undone)
○ 8 eval ' [2J'  (ok)`, b.ID, child.ID), regexp.MustCompile(`, [\d.]+[mµ]?s`).ReplaceAllString(c.ok("log", b.ID), ""))
}

func TestCommandLineMergeCanBeRefusedOrUndone(t *testing.T) {
	t.Parallel()
	const describe = "ls /app; cat /app/text"
	c := newTerminal(t)
	first := c.Start()
	first.Sh(`mkdir /app; printf '1\n2\n3\n' >/app/text`)
	first.Branch("start")
	parent := c.StartFrom("start", api.ChildOptions{Checkpoints: new(api.Checkpoints(4))})
	require.NoError(t, c.DeleteSnapshot(t.Context(), "start", client.DeleteOptions{}))
	child := parent.Fork(api.ChildOptions{Checkpoints: new(api.Checkpoints(0))})
	child.Sh(`printf '1\nchild\n3\n' >/app/text`)
	grandchild := child.Fork()
	grandchild.Sh("noise 5000000 >/app/large")
	before := parent.Sh(`printf '1\nparent\n3\n' >/app/text; ` + describe)
	parent.Pause()
	assert.Contains(t, c.ok("diff", parent.ID, "/app"), "--- a/text\n+++ b/text\n@@ -1,3 +1,3 @@\n 1\n-2\n+parent\n 3")
	assert.Contains(t, c.forkd("", "diff", grandchild.ID, "/app").stderr, "/app/large is left out for its size")

	refused, ok := errors.AsType[*api.Error](failure(c.Merge(t.Context(), parent.ID, api.MergeRequest{From: grandchild.ID, Path: "/app"})))
	require.True(t, ok)
	assert.Equal(t, []any{409, []api.Conflict{{Path: "/app/text", Reason: "both sides changed it at line 2"}}}, []any{refused.Status, *refused.Conflicts})
	assert.Equal(t, before, parent.Sh(describe))

	applied := printedJSON[[]api.Change](c, "merge", parent.ID, grandchild.ID, "/app", "--exclude", "text")
	assert.Equal(t, []api.Change{{Path: "/app/large", Change: "added"}}, applied)
	large := func(b box) string { return send(c.Caller, "GET /v1/sandboxes/"+b.ID+"/files?path=/app/large", "").Body }
	assert.True(t, large(grandchild) == large(parent))
	require.NoError(t, failure(c.Undo(t.Context(), parent.ID, api.UndoRequest{})))
	assert.Equal(t, before, parent.Sh(describe))
}
