package integration

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/mcp"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
)

// connectMCP lends the server the process's standard streams while it starts, so its test cannot be parallel.
func connectMCP(t *testing.T, d *daemon) *sdk.ClientSession {
	serverIn, requests, err := os.Pipe()
	require.NoError(t, err)
	replies, serverOut, err := os.Pipe()
	require.NoError(t, err)
	defer func(in, out *os.File) { os.Stdin, os.Stdout = in, out }(os.Stdin, os.Stdout)
	os.Stdin, os.Stdout = serverIn, serverOut
	served := make(chan error)
	go func() {
		defer serverOut.Close()
		served <- mcp.Serve(context.Background(), mcp.Options{Daemon: d.Client, DefaultTag: base, Spawn: d.Spawn})
	}()
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), &sdk.IOTransport{Reader: replies, Writer: requests}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, errors.Join(session.Close(), <-served)) })
	return session
}

func TestMCP(t *testing.T) {
	d := daemontest.New(t, daemontest.OnLoopback)
	session := connectMCP(t, d)
	try := func(t *testing.T, tool string, arguments message) (reply string, failed bool) {
		result, err := session.CallTool(t.Context(), &sdk.CallToolParams{Name: tool, Arguments: arguments})
		require.NoError(t, err)
		return result.Content[0].(*sdk.TextContent).Text, result.IsError
	}
	call := func(t *testing.T, tool string, b box, arguments message) string {
		t.Helper()
		if b.ID != "" {
			arguments["sandbox_id"] = b.ID
		}
		reply, failed := try(t, tool, arguments)
		require.False(t, failed, reply)
		return reply
	}
	only := func(t *testing.T, reply string) box {
		var children []struct{ ID string }
		require.NoError(t, json.Unmarshal([]byte(reply), &children))
		require.Len(t, children, 1)
		return d.Box(children[0].ID)
	}

	t.Run("a session's command is passed on as it is", func(t *testing.T) {
		b := d.Start()
		defer b.Kill()
		require.Contains(t, call(t, "exec_command", b, message{"session": "main", "command": "echo hello"}), `hello\n`)
		steps, err := d.History(t.Context(), b.ID)
		require.NoError(t, err)
		require.Equal(t, "echo hello", steps[0].Text)
	})

	t.Run("a sandbox is spawned, used, forked, branched and killed", func(t *testing.T) {
		b := only(t, call(t, "spawn_sandboxes", box{}, message{"env": message{"A": "b"}}))
		assert.Contains(t, call(t, "exec_command", b, message{"command": "echo $A; exit 3"}), `"exit_code":3`)
		call(t, "eval_code", b, message{"code": "x = 41"})
		child := only(t, call(t, "fork_sandbox", b, message{}))
		assert.Contains(t, call(t, "eval_code", child, message{"code": "x + 1"}), `"result":"42"`)
		call(t, "branch_sandbox", child, message{"tag": "saved"})
		assert.Contains(t, call(t, "list_snapshots", box{}, message{}), `"saved"`)
		call(t, "kill_sandbox", child, message{})
		assert.Equal(t, b.ID, only(t, call(t, "list_sandboxes", box{}, message{})).ID)
	})
	t.Run("a long file is read in parts", func(t *testing.T) {
		b, content := d.Start(), strings.Repeat("é", 10_000)
		call(t, "write_file", b, message{"path": "/app/long", "content": content})
		assert.Contains(t, call(t, "list_files", b, message{"path": "/app"}), "long")
		var whole string
		for offset, parts := 0, 0; parts == 0 || offset > 0; parts++ {
			var part struct {
				Content    string
				NextOffset int `json:"next_offset"`
			}
			require.NoError(t, json.Unmarshal([]byte(call(t, "read_file", b, message{"path": "/app/long", "offset": offset})), &part))
			require.Less(t, len(part.Content), len(content))
			whole, offset = whole+part.Content, part.NextOffset
		}
		assert.Equal(t, content, whole)
	})
	t.Run("a command is undone, and a fork's change is merged", func(t *testing.T) {
		b := only(t, call(t, "spawn_sandboxes", box{}, message{"checkpoints": true}))
		b.Sh("echo kept >/note")
		call(t, "exec_command", b, message{"args": []string{"rm", "/note"}})
		assert.Contains(t, call(t, "get_history", b, message{}), "rm /note")
		call(t, "undo", b, message{})
		child := b.Fork()
		child.Sh("echo more >>/note")
		assert.Contains(t, call(t, "diff", child, message{}), "+more")
		call(t, "merge", b, message{"from": child.ID})
		assert.Equal(t, "kept\nmore", b.Sh("cat /note"))
	})
	t.Run("explore keeps the best attempt that passes, and no other", func(t *testing.T) {
		b := d.Start()
		before := len(listed(t, d.Caller))
		call(t, "explore", b, message{"candidates": []string{"echo 1 >/n", "echo 2 >/n", "echo 3 >/n; touch /broken"}, "check": "test -e /broken && exit 1; true", "score": "cat /n"})
		assert.Equal(t, "2", b.Sh("cat /n"))
		assert.Len(t, listed(t, d.Caller), before)
	})
	t.Run("a mistake is the tool's error, which the model can read", func(t *testing.T) {
		reply, failed := try(t, "ping_sandbox", message{"sandbox_id": "sb-absent"})
		assert.True(t, failed)
		assert.Contains(t, reply, "sandbox sb-absent not found")
	})
}
