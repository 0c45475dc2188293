package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
)

// What docs/reference/performance.md measures beside `forkd bench`. Each runs once (-benchtime=1x), takes
// turns between the cases that it compares, and reports medians.

const (
	samples     = 7
	firstResult = "float(np.random.rand(100, 100).sum())"
	mebibyte    = 1 << 20
)

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// compare reports two cases in milliseconds, and the second as a multiple of the first.
func compare(b *testing.B, names [2]string, cases ...func() float64) {
	compareOver(b, samples, names, cases...)
}

func compareOver(b *testing.B, turns int, names [2]string, cases ...func() float64) {
	var times [2][]float64
	for range turns {
		for i, measure := range cases {
			times[i] = append(times[i], measure())
		}
	}
	for i, name := range names {
		b.ReportMetric(median(times[i]), name+"-ms")
	}
	b.ReportMetric(median(times[1])/median(times[0]), "ratio")
	b.ReportMetric(0, "ns/op")
}

// toFirstResult times from the call that starts a sandbox to its first numpy result.
func toFirstResult(b *testing.B, start func() box) func() float64 {
	return func() float64 {
		began := time.Now()
		child := start()
		child.eval(b, firstResult)
		defer child.kill(b)
		return time.Since(began).Seconds() * 1000
	}
}

func onEachBackend(b *testing.B, run func(*testing.B, *daemon)) {
	choices := []string{"STORAGE=layers", "STORAGE=files", "STORAGE=layers,PATCH_BYTES=0"}
	if testenv.Hypervisor() == "firecracker" {
		choices[2] = "STORAGE=layers,MEMORY=uffd"
	}
	for _, choice := range choices {
		b.Run(choice, func(b *testing.B) {
			run(b, newDaemonOn(b, strings.Split("FORKD_"+strings.ReplaceAll(choice, ",", ",FORKD_"), ",")...))
		})
	}
}

func BenchmarkForkWithAFullDisk(b *testing.B) {
	onEachBackend(b, func(b *testing.B, d *daemon) {
		// Written past the guest's page cache, or it would be a gibibyte of changed memory too.
		const write = "head -c 1M /dev/urandom >/run/block; perl -e 'local $/; $b = <STDIN>; print $b for 1..%d' </run/block | " +
			"dd of=/srv/data bs=1M iflag=fullblock oflag=direct conv=fsync status=none"
		var forks []func() float64
		for _, mebibytes := range []int{1, 1024} {
			source := d.one(b)
			source.sh(b, fmt.Sprintf(write, mebibytes))
			forks = append(forks, toFirstResult(b, func() box { return source.fork(b, 1)[0] }))
		}
		empty, full := forks[0](), forks[1]()
		compare(b, [2]string{"1MiB", "1GiB"}, forks...)
		b.ReportMetric(full/empty, "first-fork-ratio")
	})
}

// usedMemory is what processes, the page cache and the kernel's tables take. The host must be otherwise idle.
func usedMemory(b *testing.B) (bytes float64) {
	info, err := os.ReadFile("/proc/meminfo")
	require.NoError(b, err)
	for line := range strings.Lines(string(info)) {
		var name string
		var kibibytes float64
		if _, err := fmt.Sscan(line, &name, &kibibytes); err == nil &&
			slices.Contains([]string{"AnonPages:", "Cached:", "Buffers:", "Slab:", "PageTables:", "SecPageTables:", "KernelStack:", "VmallocUsed:"}, name) {
			bytes += kibibytes * 1024
		}
	}
	return bytes
}

func BenchmarkLiveGenerations(b *testing.B) {
	onEachBackend(b, func(b *testing.B, d *daemon) {
		const generations = 20
		newest := d.one(b)
		newest.eval(b, firstResult)
		before := usedMemory(b)
		var times []float64
		for range generations {
			began := time.Now()
			newest = newest.fork(b, 1)[0]
			newest.eval(b, firstResult)
			times = append(times, time.Since(began).Seconds()*1000)
		}
		b.ReportMetric((usedMemory(b)-before)/generations/mebibyte, "MiB/generation")
		b.ReportMetric(median(times), "fork-ms")
		b.ReportMetric(0, "ns/op")
	})
}
