package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

// laterBranch is the branch of one sandbox whose pause is compared with its first.
const laterBranch = 20

func (r *rig) measurePauses(ctx context.Context) error {
	for i, mebibytes := range r.PauseMiB {
		tag := parent
		if mebibytes != r.report.GuestMiB {
			tag = fmt.Sprint("sized-", mebibytes)
			if _, err := r.CreateSnapshot(ctx, api.SnapshotRequest{Tag: tag, MemoryMiB: &mebibytes, Reuse: true}); err != nil {
				return err
			}
		}
		p, size := &r.report, fmt.Sprintf(" at %d MiB", mebibytes)
		floor, diff := p.timing("bare pause"+size), p.timing("diff pause"+size)
		if err := alternate(ctx, r.Samples, r.barePauseTrial(ctx, floor, tag), r.pauseTrial(ctx, tag, api.ModeDiff, map[int]*Series{1: diff})); err != nil {
			return err
		}
		p.atMost("diff pause / bare pause"+size, diff.Median/floor.Median, 1.2)
		if i == 0 {
			if err := r.measureOtherPauses(ctx, tag); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *rig) measureOtherPauses(ctx context.Context, tag string) error {
	p := &r.report
	full, first, later := p.timing("full pause"), p.timing("first diff pause"), p.timing(fmt.Sprintf("%dth diff pause", laterBranch))
	err := alternate(ctx, max(r.fewSamples(), r.Samples/2),
		r.pauseTrial(ctx, tag, api.ModeFull, map[int]*Series{1: full}), r.pauseTrial(ctx, tag, api.ModeDiff, map[int]*Series{1: first, laterBranch: later}))
	if err != nil {
		return err
	}
	p.atMost("diff pause / full pause", first.Median/full.Median, 0.1)
	if p.Hypervisor == "firecracker" { // QEMU's list of changed pages counts from the restore
		p.atMost(later.Name+" / first", later.Median/first.Median, 1.2)
	}
	return nil
}

// pauseTrial branches one child until each of the series has had its branch. The guest computes a result before each.
func (r *rig) pauseTrial(ctx context.Context, tag, mode string, series map[int]*Series) func() error {
	return func() error {
		began := time.Now()
		source, err := r.spawn(ctx, tag, 1)
		awaitRestock(began)
		for count, left := 1, len(series); err == nil && left > 0; count++ {
			if err = r.answered(ctx, source); err != nil {
				break
			}
			if series[count] != nil {
				settle()
			}
			var branch api.Snapshot
			if branch, err = r.Branch(ctx, source[0].ID, api.BranchRequest{Mode: mode}); err != nil {
				break
			}
			if series[count] != nil {
				series[count].add(float64(branch.PauseMicros) / 1000)
				left--
			}
			err = r.DeleteSnapshot(ctx, branch.Tag, client.DeleteOptions{Force: true})
		}
		return errors.Join(err, r.kill(ctx, source))
	}
}

func (r *rig) barePauseTrial(ctx context.Context, series *Series, tag string) func() error {
	return func() error {
		inMemory, err := os.MkdirTemp("/dev/shm", "forkd-bench-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(inMemory)
		return r.withFloor(ctx, tag, 1, func(f *floor) error {
			settle()
			took, err := f.vms[0].Diff(ctx, inMemory)
			series.add(milliseconds(took))
			return err
		})
	}
}
