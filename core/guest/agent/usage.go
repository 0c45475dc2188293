package agent

import (
	"errors"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// usageWindow is how long the CPUs are watched.
const usageWindow = 200 * time.Millisecond

func measureUsage() (*wire.Usage, error) {
	busyBefore, allBefore := cpuTicks()
	time.Sleep(usageWindow)
	busy, all := cpuTicks()
	var disk unix.Statfs_t
	text, err := os.ReadFile("/proc/meminfo")
	err = errors.Join(err, unix.Statfs("/", &disk))
	memory := map[string]uint64{}
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); len(fields) > 1 {
			kibibytes, _ := strconv.ParseUint(fields[1], 10, 64)
			memory[fields[0]] = kibibytes << 10
		}
	}
	return &wire.Usage{
		BusyPerMille: uint32(1000 * (busy - busyBefore) / max(all-allBefore, 1)),
		MemoryTotal:  memory["MemTotal:"], MemoryUsed: memory["MemTotal:"] - memory["MemAvailable:"], MemoryCached: memory["Cached:"],
		DiskTotal: disk.Blocks * uint64(disk.Bsize), DiskUsed: (disk.Blocks - disk.Bfree) * uint64(disk.Bsize),
	}, err
}

func cpuTicks() (busy, all uint64) {
	const idle, waiting = 4, 5
	text, _ := os.ReadFile("/proc/stat")
	first, _, _ := strings.Cut(string(text), "\n")
	for column, field := range strings.Fields(first) {
		ticks, _ := strconv.ParseUint(field, 10, 64)
		if all += ticks; column != idle && column != waiting {
			busy += ticks
		}
	}
	return busy, all
}
