package integration

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

var preemptible = api.ChildOptions{Preemptible: new(true)}

func states(boxes ...box) (all []string) {
	for _, b := range boxes {
		all = append(all, b.State())
	}
	return all
}

func TestPreemption(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"the one that has been idle longest gives way, and wakes at its next call": func(t *testing.T, d *daemon) {
			first, second := founder(d.Caller, preemptible), founder(d.Caller, preemptible)
			advance(time.Second)
			live(t, second, "b", "b")
			advance(time.Second)
			live(t, first, "a", "a")
			third := d.Start()
			require.Equal(t, []string{"running", "paused", "running"}, states(first, second, third))
			assert.Contains(t, text(second.Info().Reason), "gave its memory")

			live(t, second, "c", "bc")
			require.Equal(t, []string{"paused", "running", "running"}, states(first, second, third))
			assert.Nil(t, second.Info().Reason)
		},
		"nobody gives way unasked, during a call or with a process": func(t *testing.T, d *daemon) {
			plain, busy := d.Start(), d.Start(preemptible)
			requireFull := func() {
				t.Helper()
				require.ErrorIs(t, failure(spawn(t, d.Caller, api.ChildOptions{})), errdefs.Unavailable)
				require.Equal(t, []string{"running", "running"}, states(plain, busy))
			}
			ended := beginScript(t, d.Caller, busy, "sleep 5")
			requireFull()
			require.NoError(t, (<-ended).err)
			require.NoError(t, failure(d.StartProcess(t.Context(), busy.ID, api.ProcessRequest{Args: api.Shell("sleep 5")})))
			requireFull()

			waiting := beginSpawn(t, d.Caller, patient)
			require.NoError(t, (<-waiting).err)
			assert.Equal(t, []string{"running", "paused"}, states(plain, busy))
		},
		"what could never fit, or is over its quota, pauses nobody": func(t *testing.T, d *daemon) {
			user := d.NewTenant("modest", api.Quota{MaxSandboxes: new(1)})
			own, other := user.Start(preemptible), d.Start(preemptible)
			require.ErrorIs(t, failure(spawn(t, d.Caller, api.ChildOptions{N: new(3)})), errdefs.Unavailable)
			require.ErrorIs(t, failure(spawn(t, user, api.ChildOptions{})), errdefs.OverQuota)
			assert.Equal(t, []string{"running", "running"}, states(own, other))
		},
		"it lasts through a fork and a restart of the daemon": func(t *testing.T, d *daemon) {
			source := d.Start(preemptible)
			heir := source.Fork()
			d.RestartDaemon()
			require.Len(t, d.Boxes(spawn(t, d.Caller, api.ChildOptions{N: new(2)})), 2)
			assert.Equal(t, []string{"paused", "paused"}, states(source, heir))
		},
		"a pause that fails loses nothing": func(t *testing.T, d *daemon) {
			d.Start()
			b := founder(d.Caller, preemptible)
			d.FailNext("Storage.SealDisk")
			require.ErrorIs(t, failure(spawn(t, d.Caller, api.ChildOptions{})), errdefs.Unavailable)
			live(t, b, "a", "a")
		},
		"five times as many rollouts as fit all finish, and are not slowed": func(t *testing.T, d *daemon) {
			const steps, work, thought = 5, time.Second, 9 * time.Second
			began := time.Now()
			var rollouts errgroup.Group
			for range 10 {
				rollouts.Go(func() error {
					children, err := spawn(t, d.Caller, preemptible)
					if err != nil {
						return err
					}
					for step := range steps {
						code := map[bool]string{true: "n = 0; time.sleep(1); n", false: "n += 1; time.sleep(1); n"}[step == 0]
						result, failure := d.Eval(t.Context(), children[0].ID, api.EvalRequest{Code: code})
						assert.Equal(t, fmt.Sprint(step), text(result.Result))
						assert.LessOrEqual(t, len(d.VMs()), 2)
						err = errors.Join(err, failure)
						time.Sleep(thought)
					}
					return errors.Join(err, d.Kill(t.Context(), children[0].ID))
				})
			}
			require.NoError(t, rollouts.Wait())
			assert.Less(t, time.Since(began), (steps+1)*(work+thought), "by the test's own clock")
		},
	}, roomFor(2))
}
