package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

func history(t *testing.T, d *daemon, b box) []api.HistoryEntry {
	entries, err := d.History(t.Context(), b.ID)
	require.NoError(t, err)
	return entries
}

func checkpoints(t *testing.T, d *daemon, b box) (indexes []string) {
	for _, tag := range tags(t, d.Caller) {
		if index, found := strings.CutPrefix(tag, "checkpoint-"+b.ID+"-"); found {
			indexes = append(indexes, index)
		}
	}
	return indexes
}

func TestHistory(t *testing.T) {
	four := api.ChildOptions{Checkpoints: new(api.Checkpoints(4))}
	runEach(t, map[string]func(*testing.T, *daemon){
		"an undo brings back files and variables, and a kill takes the checkpoints along": func(t *testing.T, d *daemon) {
			b := d.Start(four)
			b.Sh("echo hours of work >/notes")
			b.Sh("rm /notes")
			b.Eval("late = 1")
			require.NoError(t, failure(d.Undo(t.Context(), b.ID, api.UndoRequest{Steps: 2})))
			assert.Equal(t, "hours of work", b.Sh("cat /notes"))
			entries := history(t, d, b)
			require.Len(t, entries, 4)
			assert.Equal(t, []any{false, true, true, false, 1}, []any{entries[0].Undone, entries[1].Undone, entries[2].Undone, entries[3].Undone, entries[3].After})
			assert.Contains(t, b.Eval("late"), "NameError")
			assert.Equal(t, "gone", d.StartFrom(*entries[2].Checkpoint).Sh("test -e /notes || echo gone"))
			b.Kill()
			assert.Empty(t, checkpoints(t, d, b))
			assert.NoFileExists(t, filepath.Join(d.Config.DataDir, "history", b.ID))
		},
		"it has each outcome, and outlasts the daemon": func(t *testing.T, d *daemon) {
			ctx, b := t.Context(), d.Start()
			require.NoError(t, failure(d.Exec(ctx, b.ID, api.ExecRequest{Args: api.Shell("exit 3")})))
			b.Eval("raise ValueError('bad')")
			require.NoError(t, failure(d.Exec(ctx, b.ID, api.ExecRequest{Args: []string{"sleep", "600"}})))
			require.NoError(t, failure(d.StartProcess(ctx, b.ID, api.ProcessRequest{Args: []string{"echo", "un read"}})))
			require.NoError(t, failure(d.StartProcess(ctx, b.ID, api.ProcessRequest{Args: []string{"cat"}, Stdin: true})))
			repeated := func() {
				send(d.Caller, "POST /v1/sandboxes/"+b.ID+"/eval", `{"code":"6 + 7"}`, api.IdempotencyKey, "key")
			}
			repeated()
			stray := filepath.Join(d.Config.DataDir, "history", "sb-gone")
			require.NoError(t, os.WriteFile(stray, nil, 0o600))
			d.RestartDaemon()
			repeated()
			history(t, d, b) // which learns of the end of echo
			b.Pause()
			var seen []string
			for _, entry := range history(t, d, b) {
				seen = append(seen, strings.TrimSpace(fmt.Sprintf("%d %s %s: %s %s", entry.Index, entry.Kind, entry.Text, entry.Outcome, text(entry.Error))))
			}
			assert.Equal(t, []string{
				"1 exec exit 3: failed", "2 eval raise ValueError('bad'): failed ValueError: bad", "3 exec sleep 600: timed_out",
				"4 exec echo 'un read': ok", "5 exec cat: unfinished", "6 eval 6 + 7: ok",
			}, seen)
			assert.Equal(t, "paused", b.State())
			assert.NoFileExists(t, stray)
			require.ErrorContains(t, failure(d.Undo(ctx, b.ID, api.UndoRequest{})), "had no checkpoints")
		},
		"checkpoints are thinned out": func(t *testing.T, d *daemon) {
			b := d.Start(four)
			undo := func(request api.UndoRequest) error { return failure(d.Undo(t.Context(), b.ID, request)) }
			for value := range 6 {
				b.Eval(fmt.Sprint("x = ", value+1))
			}
			assert.ElementsMatch(t, []string{"1", "4", "5", "6"}, checkpoints(t, d, b))
			require.ErrorContains(t, undo(api.UndoRequest{Before: 2}), "thinned out")
			require.ErrorIs(t, undo(api.UndoRequest{Before: 99}), errdefs.NotFound)
			require.ErrorIs(t, undo(api.UndoRequest{Steps: 7}), errdefs.Conflict)
			require.NoError(t, undo(api.UndoRequest{Before: 5}))
			assert.Equal(t, "4", b.Fork().Eval("x"))
			b.Update(api.SandboxPatch{Checkpoints: new(api.Checkpoints(0))})
			assert.Empty(t, checkpoints(t, d, b))
		},
		"a fork at a step inherits as any fork does": func(t *testing.T, d *daemon) {
			b := d.Start(api.ChildOptions{
				Checkpoints: four.Checkpoints, Network: &api.Network{Allow: []string{}}, TTLSecs: new(3600.0), Labels: map[string]string{"a": "b"},
			})
			b.Eval("x = 1")
			b.Eval("x = 2")
			child := d.Boxes(d.ForkAt(t.Context(), b.ID, 2, api.ChildOptions{}))[0]
			assert.Equal(t, "1", child.Eval("x"))
			assert.Equal(t, []any{b.ID, 1, []string{}, b.Labels}, []any{text(child.ForkedFrom), child.ForkedAfter, child.Network.Allow, child.Labels})
			assert.NotNil(t, child.ExpiresAtUnix)
			require.ErrorIs(t, failure(d.ForkAt(t.Context(), b.ID, 9, api.ChildOptions{})), errdefs.NotFound)
		},
		"a sandbox becomes its fork": func(t *testing.T, d *daemon) {
			b := founder(d.Caller)
			child := b.Fork(api.ChildOptions{Tentative: true})
			assert.True(t, child.VM().Egress().GetPolicy().GetRestricted())
			live(t, child, "a", "a")
			require.NoError(t, failure(d.Adopt(t.Context(), b.ID, child.ID)))
			live(t, b, "b", "ab")
			assert.Equal(t, []any{b.ID, gone, false}, []any{b.Sh("hostname"), child.State(), b.VM().Egress().GetPolicy().GetRestricted()})
		},
	})
}
