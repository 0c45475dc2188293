package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/forkd/forkd/cmd/forkd/internal/local"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
)

const (
	// cpuBatch is the size of the batches, unless --children has only smaller ones.
	cpuBatch = 100
	// bareStarts is how many pairs of Firecrackers are started in each round.
	bareStarts = 20
	// aftermath lets the kernel finish the work that it puts off after a kill.
	aftermath = 2 * time.Second
)

// processesWhere lists those that a file of theirs in /proc chooses.
func processesWhere(file string, chosen func(content []byte) bool) (pids []int) {
	names, _ := fsutil.Names("/proc")
	for _, name := range names {
		if pid, err := strconv.Atoi(name); err == nil {
			if content, _ := os.ReadFile("/proc/" + name + "/" + file); chosen(content) {
				pids = append(pids, pid)
			}
		}
	}
	return pids
}

// ownProcesses are the daemon, its plugins and their helpers, which alone inherit its environment.
func (r *rig) ownProcesses() []int {
	return processesWhere("environ", func(environment []byte) bool {
		return bytes.Contains(environment, []byte("FORKD_DATA_DIR="+r.data+"\x00"))
	})
}

// deferredWork matches the kernel threads that finish what system calls have put off. Others, such as kswapd, work for the whole host.
var deferredWork = regexp.MustCompile(`^(kworker/|ksoftirqd/|rcu|migration/|jbd2/|xfsaild/|btrfs-)`)

// kernelThreads finds none in a container.
func kernelThreads() []int { return processesWhere("comm", deferredWork.Match) }

// meter returns a function that gives the ms of CPU which the listed processes have used since.
func meter(list func() []int) func() float64 {
	before := map[int]time.Duration{}
	for _, pid := range list() {
		before[pid] = host.CPUTime(pid)
	}
	return func() (used float64) {
		for _, pid := range list() {
			used += milliseconds(max(0, host.CPUTime(pid)-before[pid]))
		}
		return used
	}
}

// measureHostCPU finds forkd's own cost, which emulation hides. It comes first, so that its first batch finds nothing prepared.
func (r *rig) measureHostCPU(ctx context.Context) error {
	p, count := &r.report, min(cpuBatch, slices.Max(r.Children))
	if fits, err := r.fits(ctx, count); !fits {
		return err
	}
	first, own := p.timing("CPU per child: forkd's processes, first batch"), p.timing("CPU per child: forkd's processes")
	firstKernel, kernel := p.timing("CPU per child: kernel threads, first batch"), p.timing("CPU per child: kernel threads")
	floorKernel := p.timing("CPU per child: kernel threads, for the floor's VMMs")
	bare, backToBack := p.timing("CPU to start a bare Firecracker"), p.timing("CPU to start a bare Firecracker, right after another")
	batch := func(own, kernel *Series) error {
		settle()
		ownUsed, kernelUsed := meter(r.ownProcesses), meter(kernelThreads)
		began := time.Now()
		children, err := r.spawn(ctx, parent, count)
		err = errors.Join(err, r.kill(ctx, children))
		awaitRestock(began)
		time.Sleep(aftermath)
		own.add(ownUsed() / float64(count))
		kernel.add(kernelUsed() / float64(count))
		return err
	}
	floor := func() error {
		f, err := r.newFloor(ctx, parent, count, false)
		defer f.close()
		if err != nil {
			return err
		}
		time.Sleep(aftermath)
		kernelUsed := meter(kernelThreads)
		err = f.greet(ctx)
		f.stop()
		time.Sleep(aftermath)
		floorKernel.add(kernelUsed() / float64(count))
		return err
	}
	var noFirecracker error
	firecrackers := func() error {
		for i := 0; i < bareStarts && noFirecracker == nil; i++ {
			settle()
			for _, series := range []*Series{bare, backToBack} { // the second finds the CPU's caches full of the first
				var used time.Duration
				if used, noFirecracker = local.FirecrackerStartCPU(ctx, r.Config, r.dir); noFirecracker == nil {
					series.add(milliseconds(used))
				}
			}
		}
		return nil
	}
	if err := batch(first, firstKernel); err != nil {
		return err
	}
	if err := alternate(ctx, r.fewSamples(), func() error { return batch(own, kernel) }, firecrackers, floor); err != nil {
		return err
	}
	if noFirecracker != nil {
		p.Series = slices.DeleteFunc(p.Series, func(s *Series) bool { return s == bare || s == backToBack })
		p.note("The CPU per child is compared with nothing: %v", noFirecracker)
		return nil //nolint:nilerr // the note says so
	}
	// What those threads would do for the VMMs anyway is not forkd's.
	over := func(own, kernel *Series) float64 {
		return (own.Median + max(0, kernel.Median-floorKernel.Median)) / bare.Median
	}
	p.atMost(fmt.Sprintf("CPU per child of %d / starting Firecracker", count), over(own, kernel), 4)
	p.note("In the first batch, the CPU per child was %s times that of starting Firecracker.", figure(over(first, firstKernel)))
	return nil
}
