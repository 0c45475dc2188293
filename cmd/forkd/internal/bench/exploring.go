package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

const attempts = 8

// measureExploring runs both until their children are gone, since an exploration does.
func (r *rig) measureExploring(ctx context.Context) error {
	fork, explore := r.report.timing(fmt.Sprint("fork and kill of ", attempts)), r.report.timing(fmt.Sprint("explore of ", attempts))
	trial := func(series *Series, work func(source string) error) func() error {
		return r.sourceTrial(ctx, func(source string) error {
			defer awaitRestock(time.Now())
			return series.time(attempts, func() error { return work(source) })
		})
	}
	err := alternate(ctx, r.fewSamples(), trial(fork, func(source string) error {
		children, err := r.Fork(ctx, source, api.ChildOptions{N: new(attempts)})
		return errors.Join(err, r.answered(ctx, children), r.kill(ctx, children))
	}), trial(explore, func(source string) error {
		result, err := r.Explore(ctx, source, client.Exploration{Count: attempts, Try: func(ctx context.Context, _ int, child string) (float64, string, error) {
			return 1, "", r.eval(ctx, child, firstResult)
		}})
		for _, attempt := range result.Attempts {
			if attempt.Score == nil {
				err = errors.Join(err, errors.New(attempt.Error))
			}
		}
		return err
	}))
	if err != nil {
		return err
	}
	r.report.atMost(explore.Name+" / fork", explore.Median/fork.Median, 1.25)
	return r.measureCheckpoints(ctx)
}

func (r *rig) measureCheckpoints(ctx context.Context) error {
	children, err := r.warmChildren(ctx, 2)
	if err == nil {
		_, err = r.Update(ctx, children[1].ID, api.SandboxPatch{Checkpoints: new(api.Checkpoints(api.DefaultCheckpoints))})
	}
	if err != nil {
		return err
	}
	trial := func(series *Series, id string) func() error {
		return func() error {
			return series.time(1, func() error {
				_, err := r.Exec(ctx, id, api.ExecRequest{Args: []string{"true"}})
				return err
			})
		}
	}
	return alternate(ctx, r.Samples, trial(r.report.timing("command"), children[0].ID), trial(r.report.timing("command with a checkpoint"), children[1].ID))
}
