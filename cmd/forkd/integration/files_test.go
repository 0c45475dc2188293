package integration

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

func TestFileRoutes(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"a file is written, described, moved, read and removed": func(t *testing.T, d *daemon) {
			ctx, b := t.Context(), d.Start()
			files, content := d.Files(b.ID, "user"), strings.Repeat("\x00\xff", 200_000)
			require.NoError(t, files.Write(ctx, "made/a", 0o600, strings.NewReader(content)))
			require.NoError(t, files.Move(ctx, "made/a", "made/b"))
			entries, err := files.List(ctx, "~/made")
			require.NoError(t, err)
			require.Len(t, entries, 1)
			assert.Equal(t, []any{"/home/user/made/b", int64(len(content)), "user"}, []any{entries[0].Path, entries[0].Size, entries[0].Owner})
			route := "GET /v1/sandboxes/" + b.ID + "/files?path="
			assert.True(t, content == send(d.Caller, route+entries[0].Path, "").Body)
			assert.Equal(t, errdefs.Errno("EISDIR"), send(d.Caller, route+"/home", "").Failure().Errno)
			require.NoError(t, files.Remove(ctx, "made"))
			require.ErrorIs(t, failure(files.Stat(ctx, "made/b")), os.ErrNotExist)
		},
		"a directory goes from one sandbox to another as an archive": func(t *testing.T, d *daemon) {
			from, to := d.Start(), d.Start()
			from.Sh("mkdir /app/sub; echo text >/app/sub/file")
			archive, err := d.Files(from.ID, "").Archive(t.Context(), "/app")
			require.NoError(t, err)
			defer archive.Close()
			require.NoError(t, d.Files(to.ID, "").Extract(t.Context(), "/copy", archive))
			assert.Equal(t, "text", to.Sh("cat /copy/sub/file"))
		},
		"an upload outlasts a branch and a pause, and no child has a part of it": func(t *testing.T, d *daemon) {
			b, half := d.Start(), strings.Repeat("x", 300_000)
			content, feed := io.Pipe()
			written := begin(func() (any, error) { return nil, d.Files(b.ID, "").Write(t.Context(), "/big", 0, content) })
			fmt.Fprint(feed, half)
			advance(time.Second)
			child := b.Fork()
			b.Pause()
			b.Resume()
			fmt.Fprint(feed, half)
			feed.Close()
			require.NoError(t, (<-written).err)
			assert.Len(t, b.Sh("cat /big"), 2*len(half))
			assert.Equal(t, "absent", child.Sh("test -e /big || echo absent"))
		},
	})
}

func TestDiffAndMerge(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"a fork's changes are listed, and merged with the parent's own": func(t *testing.T, d *daemon) {
			parent := d.Start()
			parent.Sh(`mkdir /app; cd /app; printf '1\n2\n3\n4\n5\n' >text; touch gone`)
			child := parent.Fork()
			child.Sh(`cd /app; printf '1\n2\n3\n4\nfive\n' >text; rm gone; touch new a.log`)
			parent.Sh(`printf 'one\n2\n3\n4\n5\n' >/app/text`)
			changes, err := d.Diff(t.Context(), child.ID, api.DiffOptions{Exclude: []string{"*.log"}})
			require.NoError(t, err)
			var lines []string
			for _, change := range changes {
				lines = append(lines, change.Change+" "+change.Path)
			}
			require.Equal(t, []string{"deleted /app/gone", "added /app/new", "modified /app/text"}, lines)
			assert.Contains(t, changes[2].Patch, "-5\n+five\n")
			require.NoError(t, failure(d.Merge(t.Context(), parent.ID, api.MergeRequest{From: child.ID, Path: "/app", Exclude: []string{"*.log"}})))
			assert.Equal(t, strings.Fields("new text one 2 3 4 five"), strings.Fields(parent.Sh("ls /app; cat /app/text")))
			d.Eventually(func(t *assert.CollectT) { assert.Len(t, d.VMs(), 2) })
		},
		"a conflict changes nothing": func(t *testing.T, d *daemon) {
			parent := d.Start()
			parent.Sh("echo base >/text")
			child := parent.Fork()
			child.Sh("echo theirs >/text; touch /new")
			parent.Sh("echo ours >/text")
			refused, ok := errors.AsType[*api.Error](failure(d.Merge(t.Context(), parent.ID, api.MergeRequest{From: child.ID})))
			require.True(t, ok)
			assert.Equal(t, []any{errdefs.Conflict, "/text"}, []any{refused.Code, (*refused.Conflicts)[0].Path})
			assert.Equal(t, "ours", parent.Sh("test -e /new || cat /text"))
		},
		"a merge counts from the latest common point": func(t *testing.T, d *daemon) {
			root := d.Start()
			root.Sh(`mkdir /app; printf '1\n2\n3\n' >/app/text`)
			middle := root.Fork()
			middle.Sh("touch /app/by-middle")
			leaf := middle.Fork()
			middle.Kill()
			merged := func(into, from box) string {
				require.NoError(t, failure(d.Merge(t.Context(), into.ID, api.MergeRequest{From: from.ID, Path: "/app"})))
				return strings.ReplaceAll(into.Sh("ls /app; cat /app/text"), "\n", " ")
			}
			leaf.Sh(`cd /app; touch by-leaf; printf '1\ntwo\n3\n' >text`)
			assert.Equal(t, "by-leaf by-middle text 1 two 3", merged(root, leaf), "a sandbox between them is gone")
			leaf.Sh(`cd /app; rm by-leaf; printf '1\ndeux\n3\n' >text`)
			assert.Equal(t, "by-middle text 1 deux 3", merged(root, leaf), "a change is taken back, and a line changed again")
			root.Sh("rm /app/by-middle")
			assert.Equal(t, "text 1 deux 3", merged(leaf, root), "the other way")

			root.Sh("touch /app/later")
			younger := root.Fork()
			younger.Sh("touch /app/by-younger")
			assert.Equal(t, "by-younger text 1 deux 3", merged(leaf, younger), "a cousin brings only its own changes")
			assert.Contains(t, merged(younger, leaf), "later", "and a merge back does not take what it lacks for deleted")
		},
	})
}

func TestAGuestsPortIsReached(t *testing.T) {
	serving := func(t *testing.T, d *daemon, script string) box {
		b := d.Start()
		require.NoError(t, failure(d.StartProcess(t.Context(), b.ID, api.ProcessRequest{Args: api.Shell(script)})))
		return b
	}
	runEach(t, map[string]func(*testing.T, *daemon){
		"by the proxy, which wakes the sandbox": func(t *testing.T, d *daemon) {
			b := serving(t, d, "echo hello >/page; http-server 80")
			b.Pause()
			assert.Equal(t, "hello\n", send(d.Caller, "GET /v1/sandboxes/"+b.ID+"/ports/80/proxy/page", "").Body)
			assert.Contains(t, send(d.Caller, "GET /v1/sandboxes/"+b.ID+"/ports/81/proxy/page", "").Body, "81")
		},
		"by a websocket, which outlasts a fork": func(t *testing.T, d *daemon) {
			b := serving(t, d, "echo-server 7")
			conn, _ := d.Websocket("/v1/sandboxes/" + b.ID + "/ports/7/connect")
			for _, word := range []string{"before", "after"} {
				require.NoError(t, conn.WriteMessage(websocket.BinaryMessage, []byte(word)))
				_, echoed, err := conn.ReadMessage()
				require.NoError(t, err)
				assert.Equal(t, word, string(echoed))
				b.Fork()
			}
		},
	})
}
