package e2e

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
)

func (d *daemon) afterSteps(b *testing.B, steps int) box {
	child := d.spawnFrom(b, "python", api.ChildOptions{Checkpoints: new(api.Checkpoints(api.MaxCheckpoints))})[0]
	for range steps {
		child.eval(b, "1")
	}
	return child
}

func BenchmarkCheckpointAfterALargeWrite(b *testing.B) {
	d := newDaemon(b)
	var steps []func() float64
	for _, code := range []string{"1", "big = b'x' * (300 << 20)"} {
		child := d.afterSteps(b, 2)
		child.eval(b, code)
		child.sh(b, "true")
		steps = append(steps, averaged(1, func() { child.sh(b, "true") }))
	}
	compareOver(b, 25, [2]string{"before", "after"}, steps...)
}

func BenchmarkKillAfterManySteps(b *testing.B) {
	d := newDaemon(b)
	after := func(steps int) func() float64 {
		return func() float64 {
			child := d.afterSteps(b, steps)
			defer eventually(b, "all is erased", func() bool { return len(entries(b, d.dir+"/layers")) == 1 })
			return averaged(1, func() { child.kill(b) })()
		}
	}
	compareOver(b, 3, [2]string{"6", "600"}, after(6), after(600))
}

// BenchmarkIdleRollouts has memory for two rollouts. It compares two with ten that are preemptible.
func BenchmarkIdleRollouts(b *testing.B) {
	d := newDaemon(b, "FORKD_LIMITS_CHILD_RESERVE_BYTES=400MiB", "FORKD_LIMITS_MEMORY_BYTES=1190MiB")
	const steps, work, thought = 4, 1, 9 * time.Second
	rollouts := func(count int) func() float64 {
		return averaged(1, func() {
			var all errgroup.Group
			for range count {
				all.Go(func() error {
					children, err := d.Spawn(b.Context(), api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{Preemptible: new(true)}})
					if err != nil {
						return err
					}
					for step := range steps {
						code := fmt.Sprintf("import time; time.sleep(%d); n = globals().get('n', -1) + 1; n", work)
						if result, err := d.Eval(b.Context(), children[0].ID, api.EvalRequest{Code: code}); err != nil || text(result.Result) != fmt.Sprint(step) {
							return errors.Join(err, fmt.Errorf("step %d gave %+v", step, result))
						}
						time.Sleep(thought)
					}
					return d.Kill(b.Context(), children[0].ID)
				})
			}
			require.NoError(b, all.Wait())
		})
	}
	compareOver(b, 1, [2]string{"2", "10"}, rollouts(2), rollouts(10))
}
