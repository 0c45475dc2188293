package integration

import (
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

func forking(c *caller, limit int) box { return c.Start(api.ChildOptions{SelfForkLimit: &limit}) }

// forkedFromInside lists the children that are there once all is quiet.
func forkedFromInside(t *testing.T, c *caller) []box {
	advance(10 * time.Second)
	return slices.DeleteFunc(listed(t, c), func(b box) bool { return b.SelfForkIndex == 0 })
}

func stderrOf(t *testing.T, c *caller, b box, script string) string {
	result, err := c.Exec(t.Context(), b.ID, api.ExecRequest{Args: api.Shell(script)})
	require.NoError(t, err)
	return result.Stderr
}

func TestForksFromInside(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"the parent gets each child's result, and the children go": func(t *testing.T, d *daemon) {
			b := forking(d.Caller, 2)
			assert.Equal(t, "7\nits command or code failed with status 3", b.Sh("fork 2; test $INDEX = 1 && result 7; test $INDEX = 2 && exit 3; join"))
			assert.Empty(t, forkedFromInside(t, d.Caller))
			assert.Contains(t, stderrOf(t, d.Caller, b, "fork 1"), "self_fork_limit is 2, and this sandbox's family has used 2")
		},
		"the limit is the whole family's, which ends with its root": func(t *testing.T, d *daemon) {
			b := forking(d.Caller, 3)
			require.NoError(t, failure(d.StartProcess(t.Context(), b.ID, api.ProcessRequest{Args: api.Shell("fork 1; fork 1; fork 1; sleep infinity")})))
			family := forkedFromInside(t, d.Caller)
			assert.Len(t, family, 3)
			for _, child := range family {
				assert.Contains(t, stderrOf(t, d.Caller, child, "fork 1"), "self_fork_limit is 3")
			}
			b.Kill()
			assert.Empty(t, forkedFromInside(t, d.Caller))
		},
		"they are off by default, and within the quota": func(t *testing.T, d *daemon) {
			user := d.NewTenant("small", api.Quota{MaxSandboxes: new(2)})
			b := forking(user, 2)
			assert.Contains(t, stderrOf(t, user, b, "fork 2"), "max_sandboxes")
			assert.Equal(t, "it had not finished when the wait timed out", b.Sh("fork 1; test $INDEX = 0 || sleep 600; join 5"))
			assert.Empty(t, forkedFromInside(t, user))
			assert.Contains(t, stderrOf(t, user, b.Fork(api.ChildOptions{SelfForkLimit: new(0)}), "fork 1"), "may not fork itself")
		},
		"a wait outlasts the daemon and a pause": func(t *testing.T, d *daemon) {
			b := forking(d.Caller, 1)
			script := "fork 1; test $INDEX = 0 || await /go; test $INDEX = 0 || result 7; join >/part; mv /part /results"
			require.NoError(t, failure(d.StartProcess(t.Context(), b.ID, api.ProcessRequest{Args: api.Shell(script)})))
			children := forkedFromInside(t, d.Caller)
			require.Len(t, children, 1)
			d.RestartDaemon()
			b.Pause()
			children[0].Sh("touch /go")
			assert.Equal(t, "7", b.Sh("await /results; cat /results"))
			assert.Contains(t, stderrOf(t, d.Caller, b, "fork 1"), "has used 1")
		},
		"a wait wakes a paused child": func(t *testing.T, d *daemon) {
			b := forking(d.Caller, 1)
			b.Sh("fork 1; test $INDEX = 0 && exit; sleep 60; result 7")
			forkedFromInside(t, d.Caller)[0].Pause()
			assert.Equal(t, "7", b.Sh("join"))
			assert.Empty(t, forkedFromInside(t, d.Caller))
		},
	})
}

func TestAnOutboxReleasesNothingTwice(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		got := make(chan string, 10)
		d.Outside = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			got <- r.Header.Get(api.IdempotencyKey) + " " + string(body)
			w.WriteHeader(http.StatusAccepted)
		})
		b := d.Start()
		release := func(resend ...string) (outcomes []string) {
			items, err := d.ReleaseOutbox(t.Context(), b.ID, api.ReleaseRequest{Resend: resend})
			require.NoError(t, err)
			for _, item := range items {
				outcomes = append(outcomes, fmt.Sprint(item.Kind, " ", item.Outcome, " ", item.Attempts))
			}
			return outcomes
		}
		key := strings.Fields(b.Sh("outbox POST http://hooks.test/ first; outbox 42"))[0]
		b.Branch("queued")
		require.Empty(t, got)
		assert.Equal(t, []string{"request sent 1", "message sent 1"}, release())
		assert.Empty(t, release())
		d.RestartDaemon()
		b.Rollback("queued")
		assert.Equal(t, []string{"request sent 1", "message sent 1"}, release())
		assert.Equal(t, []any{key + " first", 0}, []any{<-got, len(got)})
		assert.Equal(t, []string{"request sent 2"}, release(key))
		assert.Equal(t, key+" first", <-got)
		require.ErrorIs(t, failure(d.ReleaseOutbox(t.Context(), b.ID, api.ReleaseRequest{Resend: []string{"../absent"}})), errdefs.NotFound)
		b.Kill()
		assert.NoDirExists(t, filepath.Join(d.Config.DataDir, "outbox", b.ID))
	})
}
