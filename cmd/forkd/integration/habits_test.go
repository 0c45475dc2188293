package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
)

func TestASnapshotIsNamedAsDockerNamesAnImage(t *testing.T) {
	t.Parallel()
	c := newTerminal(t)
	b := c.Start()
	b.Sh("echo app >/mark")
	c.ok("branch", b.ID, "--tag", "app")
	assert.Equal(t, "app", c.Box(c.ok("fork", "app")).Sh("cat /mark"))
	assert.Equal(t, "app", c.ok("run", "--rm", "app", "--", "cat", "/mark"))
	assert.Equal(t, "b", c.ok("run", "app", "-e", "A=b", "--", "sh", "-c", "echo $A"))
	assert.Equal(t, "a -- b", c.ok("run", "echo", "a", "--", "b"))
	c.exitsWith(127, "forkd run --tag app -- COMMAND", "run", "app", "true")
	c.exitsWith(1, `did you mean "python"?`, "fork", "--tag", "pyhton")
	c.exitsWith(125, `did you mean "python"?`, "run", "pyhton", "--", "true")
	c.exitsWith(2, "id is empty", "fork", "")
	assert.Regexp(t, `^branch-[0-9a-f]{16}$`, c.ok("branch", b.ID))

	lookalike := b.ID[3:7]
	c.ok("snapshot", "--from", "python", "--tag", lookalike)
	assert.Equal(t, lookalike, printedJSON[[]api.Sandbox](c, "fork", lookalike)[0].SnapshotTag, "a tag wins over the start of an id")
}

func TestExecNeedsNoDashes(t *testing.T) {
	t.Parallel()
	c := newTerminal(t)
	id := c.ok("fork")
	assert.Equal(t, "-la --cwd x", c.ok("exec", id, "echo", "-la", "--cwd", "x"))
	assert.Equal(t, "b c", c.ok("exec", "-e", "A=b", id, "-e", "B=c", "sh", "-c", "echo $A $B"))
	assert.Equal(t, "-- x", c.ok("exec", id, "--", "echo", "--", "x"))
	assert.Contains(t, c.ok("exec", id, "--help"), "Examples:")
	c.exitsWith(127, "sh -c 'ls | wc -l'", "exec", id, "--", "ls | wc -l")
	c.exitsWith(2, "a command is required", "exec", id)
}

func TestDockersVerbsAndTheStartOfAnID(t *testing.T) {
	t.Parallel()
	c := newTerminal(t)
	ids := strings.Fields(c.ok("fork", "-n", "17"))
	id, short := ids[0], ids[0][3:11]
	assert.ElementsMatch(t, ids, strings.Fields(c.ok("ps", "-aq")))
	assert.Contains(t, c.ok("ps"), "SNAPSHOT")
	assert.Contains(t, c.ok("ps", short), "PROCESS")

	var described api.Sandbox
	require.NoError(t, json.Unmarshal([]byte(c.ok("inspect", "sb-"+short)), &described))
	assert.Equal(t, id, described.ID)
	assert.Contains(t, c.ok("inspect", "python"), `"chain_depth"`)
	c.ok("exec", short, "sh", "-c", "echo kept >/mark")
	assert.Equal(t, "kept", c.ok("cp", short+":/mark", "-"))
	assert.Equal(t, "1", c.ok("eval", "--target", id+":8888", "1"))
	assert.Equal(t, id, text(printedJSON[[]api.Sandbox](c, "fork", short)[0].ForkedFrom))

	// Two of 17 ids share their first digit.
	seen := map[byte]bool{}
	for _, each := range ids {
		if seen[each[3]] {
			c.exitsWith(1, "type more of it", "rm", each[3:4])
			break
		}
		seen[each[3]] = true
	}
	c.exitsWith(1, "not found", "rm", "sb-")
	c.ok("rm", "-f", short, ids[1])
	assert.Len(t, c.VMs(), 16)
}

func TestLogs(t *testing.T) {
	t.Parallel()
	c := newTerminal(t)
	id := c.ok("fork")
	consoles, err := filepath.Glob(filepath.Join(c.Config.DataDir, "instances", "vm-*"))
	require.NoError(t, err)
	for _, dir := range consoles {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "vmm.log"), []byte("one\r\ntwo\x1b[2J\r\n"), 0o600))
	}
	assert.Equal(t, "one\ntwo [2J", c.ok("logs", id))
	later, err := c.Console(t.Context(), id, 5)
	require.NoError(t, err)
	assert.Equal(t, api.Log{Text: "two\x1b[2J\r\n", Offset: 14}, later)

	for number := range 50000 {
		fmt.Fprintln(&c.Log, "line", number)
	}
	assert.Equal(t, "line 49998\nline 49999", c.ok("logs", "--tail", "2"))
	assert.InDelta(t, api.MaxLogBytes, len(c.ok("logs")), 20)
}

func TestAFailedCallSaysWhatToDoNext(t *testing.T) {
	t.Parallel()
	c := newTerminal(t)
	for line, next := range map[string]string{
		"pause sb-absent":                    "`forkd ls` lists",
		"rmi absent":                         "`forkd images` lists",
		"volume rm absent":                   "`forkd volume ls` lists",
		"ls --daemon-url http://127.0.0.1:1": "Check FORKD_URL",
		"fork -n 0":                          "`forkd fork --help`",
	} {
		c.exitsWith(1, next, strings.Fields(line)...)
	}
	c.withToken(c.NewTenant("small", api.Quota{MaxSandboxes: new(0)}).Token).exitsWith(1, "`forkd capacity`", "fork")
	for line, next := range map[string]string{
		"stop sb-1": "`forkd kill ID`", "start sb-1": "`forkd resume ID`", "run -d python": "`forkd fork`", "commit sb-1": "branch", "rollback sb-1": "rollback ID TAG",
	} {
		c.exitsWith(2, next, strings.Fields(line)...)
	}
}

func TestHelpPutsTheDailyVerbsFirst(t *testing.T) {
	t.Parallel()
	help := newTerminal(t).ok("--help")
	assert.Regexp(t, `Daily use:\n  run .*\n  fork .*\n  exec `, help)
	assert.NotRegexp(t, `snapshot-diff|workspace|\bping\b`, help)
	assert.Less(t, strings.Count(help, "\n"), 50)
}
