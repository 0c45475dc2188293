package bench

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/forkd/forkd/core/base/host"
)

// Idle children are watched for idleWindow, once what their first result has set off is over.
const idleDelay, idleWindow = 2 * time.Second, 10 * time.Second

func mebibytes(bytes int64) float64 { return float64(bytes) / (1 << 20) }

// guestPages is what a VMM has of its own in the mapping of its guest's memory.
func guestPages(pid int, guestMiB int64) (bytes int64) {
	maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", pid))
	var size, anonymous int64
	for line := range strings.Lines(string(maps)) {
		_, _ = fmt.Sscanf(line, "Size: %d", &size)
		if _, err := fmt.Sscanf(line, "Anonymous: %d", &anonymous); err == nil && size == guestMiB<<10 {
			bytes += anonymous << 10
		}
	}
	return bytes
}

// ownMemory is the private memory of the daemon, its plugins and their helpers.
func (r *rig) ownMemory() (total int64) {
	for _, pid := range r.ownProcesses() {
		total += host.PrivateMemory(pid)
	}
	return total
}

func (r *rig) measureFootprint(ctx context.Context) error {
	p, count := &r.report, slices.Min(r.Children)
	type footprint struct{ guest, vmm, idle *Series }
	watch := func(name string, pids []int) footprint {
		f := footprint{p.series(name+": the guest's own pages", "MiB"), p.series(name+": the VMM's own memory", "MiB"), p.series(name+": idle", "% of a core")}
		time.Sleep(idleDelay)
		before, began := make([]time.Duration, len(pids)), time.Now()
		for i, pid := range pids {
			before[i] = host.CPUTime(pid)
		}
		time.Sleep(idleWindow)
		for i, pid := range pids {
			f.idle.add(100 * (host.CPUTime(pid) - before[i]).Seconds() / time.Since(began).Seconds())
		}
		for _, pid := range pids {
			f.guest.add(mebibytes(guestPages(pid, p.GuestMiB)))
			f.vmm.add(mebibytes(host.PrivateMemory(pid)))
		}
		return f
	}
	var bare footprint
	if err := r.withFloor(ctx, parent, count, func(f *floor) error { bare = watch("floor", f.pids()); return nil }); err != nil {
		return err
	}
	before := r.ownMemory()
	children, err := r.warmChildren(ctx, count)
	if err != nil {
		return err
	}
	var pids []int
	for _, child := range children {
		pids = append(pids, *child.Pid)
	}
	own := watch("child", pids)
	p.atMost("MiB in the guest beyond the floor's", own.guest.Median-bare.guest.Median, 1)
	p.atMost("MiB for each child in forkd's processes", mebibytes(r.ownMemory()-before)/float64(count), 1)
	p.atMost("% of a core for an idle child", own.idle.Median, 0.5)
	return nil
}
