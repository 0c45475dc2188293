package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/cmd/forkd/internal/local"
)

// childrenTrial times from the call that starts children until all have answered.
func (r *rig) childrenTrial(ctx context.Context, series *Series, count int, start func() ([]api.Sandbox, error)) func() error {
	return func() error {
		defer awaitRestock(time.Now())
		var children []api.Sandbox
		err := series.time(count, func() (err error) {
			if children, err = start(); err != nil {
				return err
			}
			return r.answered(ctx, children)
		})
		return errors.Join(err, r.kill(ctx, children))
	}
}

func (r *rig) spawnTrial(ctx context.Context, series *Series, tag string, count int) func() error {
	return r.childrenTrial(ctx, series, count, func() ([]api.Sandbox, error) { return r.spawn(ctx, tag, count) })
}

// sourceTrial gives work a sandbox of its own that has answered.
func (r *rig) sourceTrial(ctx context.Context, work func(source string) error) func() error {
	return func() error {
		source, err := r.warmChildren(ctx, 1)
		if err == nil {
			err = work(source[0].ID)
		}
		return errors.Join(err, r.kill(ctx, source))
	}
}

func (r *rig) floorTrial(ctx context.Context, series *Series, count int) func() error {
	return func() error {
		f, err := r.newFloor(ctx, parent, count, false)
		defer f.close()
		if err != nil {
			return err
		}
		return series.time(count, func() error { return f.start(ctx) })
	}
}

// pooledTrial gives the pool time to refill before its spawn.
func (r *rig) pooledTrial(ctx context.Context, series *Series) func() error {
	refilled := func() error {
		return local.Poll(ctx, func() (bool, error) {
			pools, err := r.Pools(ctx)
			if err != nil || len(pools) == 0 { // it has drained, or was never asked for
				return false, errors.Join(err, r.sourceTrial(ctx, func(string) error { return nil })())
			} else if pools[0].Warning != "" {
				return false, errors.New(pools[0].Warning)
			}
			return pools[0].Ready >= pools[0].Size, nil
		})
	}
	spawn := r.childrenTrial(ctx, series, 1, func() ([]api.Sandbox, error) {
		children, err := r.spawn(ctx, parent, 1)
		if err == nil && !children[0].Pooled {
			err = errors.New("the child did not come from the pool")
		}
		return children, err
	})
	return func() error {
		if err := refilled(); err != nil {
			return err
		}
		return errors.Join(spawn(), refilled()) // or the refill would slow the floor
	}
}

func (r *rig) measureSpawn(ctx context.Context) error {
	p := &r.report
	cold, floor, spawn := p.timing("cold boot"), p.timing("floor"), p.timing("spawn")
	poolFloor, pooled := p.timing("floor, beside the pool"), p.timing("spawn from the pool")
	boot := r.childrenTrial(ctx, cold, 1, func() ([]api.Sandbox, error) {
		options := r.child
		options.Cold = true
		return r.Spawn(ctx, api.SpawnRequest{SnapshotTag: parent, ChildOptions: options})
	})
	nowAndThen := func() error {
		if len(cold.Samples) < r.fewSamples() && len(cold.Samples)*5 <= len(spawn.Samples) {
			return boot()
		}
		return nil
	}
	if err := alternate(ctx, r.Samples, r.floorTrial(ctx, floor, 1), r.spawnTrial(ctx, spawn, parent, 1), nowAndThen); err != nil {
		return err
	}
	p.atMost("spawn / floor", spawn.Median/floor.Median, 1.15)
	err := r.restart(autoPool)
	if err == nil {
		err = alternate(ctx, r.Samples, r.floorTrial(ctx, poolFloor, 1), r.pooledTrial(ctx, pooled))
	}
	if err := errors.Join(err, r.restart(noPool)); err != nil {
		return err
	}
	pooledGoal := 0.15
	if p.Hypervisor == "firecracker" {
		pooledGoal = 0.25
	}
	p.atMost("spawn from the pool / floor", pooled.Median/poolFloor.Median, pooledGoal)
	p.atLeast("cold boot / spawn from the pool", cold.Median/pooled.Median, 100)
	return nil
}

func (r *rig) measureFork(ctx context.Context) error {
	spawn, fork := r.report.timing("spawn, beside the fork"), r.report.timing("fork of a running sandbox")
	forkTrial := r.sourceTrial(ctx, func(source string) error {
		return r.childrenTrial(ctx, fork, 1, func() ([]api.Sandbox, error) { return r.Fork(ctx, source, r.child) })()
	})
	if err := alternate(ctx, r.Samples, r.spawnTrial(ctx, spawn, parent, 1), forkTrial); err != nil {
		return err
	}
	r.report.atMost("fork / spawn", fork.Median/spawn.Median, 1.3)
	return nil
}

func (r *rig) measureDepth(ctx context.Context) error {
	tag := parent
	for depth := range r.Depth {
		source, err := r.spawn(ctx, tag, 1)
		if err != nil {
			return err
		}
		if err := r.eval(ctx, source[0].ID, fmt.Sprintf("generation%d = %s", depth, firstResult)); err != nil {
			return err
		}
		branch, err := r.Branch(ctx, source[0].ID, api.BranchRequest{})
		if err := errors.Join(err, r.kill(ctx, source)); err != nil {
			return err
		}
		tag = branch.Tag
	}
	p, name := &r.report, fmt.Sprint("spawn at depth ", r.Depth)
	first, shallow, deep := p.timing("first "+name), p.timing("spawn at depth 0"), p.timing(name)
	if err := r.spawnTrial(ctx, first, tag, 1)(); err != nil {
		return err
	}
	if err := alternate(ctx, r.Samples, r.spawnTrial(ctx, shallow, parent, 1), r.spawnTrial(ctx, deep, tag, 1)); err != nil {
		return err
	}
	p.atMost(name+" / depth 0", deep.Median/shallow.Median, 1.1)
	return nil
}

// childMiB is more than a child takes under emulation.
const childMiB = 48

// fits notes a batch that does not.
func (r *rig) fits(ctx context.Context, count int) (bool, error) {
	capacity, err := r.Capacity(ctx)
	if err != nil {
		return false, err
	} else if int64(count)*childMiB > capacity.Host.FreeMemoryMiB {
		r.report.note("%d children do not fit in this host's memory.", count)
		return false, nil
	}
	return true, nil
}

func (r *rig) measureBatches(ctx context.Context) error {
	var counts []int
	var floors, spawns []*Series
	var trials []func() error
	for _, count := range slices.Compact(slices.Sorted(slices.Values(r.Children))) {
		if fits, err := r.fits(ctx, count); err != nil {
			return err
		} else if !fits {
			continue
		}
		floor, spawn := r.report.timing(fmt.Sprint("floor of ", count)), r.report.timing(fmt.Sprint("spawn of ", count))
		counts, floors, spawns = append(counts, count), append(floors, floor), append(spawns, spawn)
		trials = append(trials, r.floorTrial(ctx, floor, count), r.spawnTrial(ctx, spawn, parent, count))
	}
	if err := alternate(ctx, r.fewSamples(), trials...); err != nil {
		return err
	}
	over := func(i int) float64 { return spawns[i].Median / floors[i].Median }
	for i, count := range counts {
		r.report.atMost(fmt.Sprintf("spawn of %d / floor", count), over(i), 1.15)
	}
	if last := len(counts) - 1; last > 0 {
		each := func(i int) float64 { return spawns[i].Median / float64(counts[i]) }
		r.report.atMost(fmt.Sprintf("time per child of %d / of %d", counts[last], counts[0]), each(last)/each(0), 1.2)
	}
	return nil
}
