package host

import (
	"fmt"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/forkd/forkd/core/base/fsutil"
)

// memoryFiles names a memory controller's figures in one version of control groups.
type memoryFiles struct{ mount, limit, usage, statPrefix string }

var (
	unifiedMemory = memoryFiles{"/sys/fs/cgroup", "memory.max", "memory.current", ""}
	legacyMemory  = memoryFiles{"/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}
)

// Headroom returns how many bytes this process and its children can still allocate, and how many
// they could with nothing else running: the host's, or those of a cgroup above them if that has fewer.
func Headroom() (available, total int64) { return HeadroomOf(os.Getpid()) }

// HeadroomOf is Headroom for any process.
func HeadroomOf(pid int) (available, total int64) {
	info := procFields("/proc/meminfo")
	available, total = kibibytes(info["MemAvailable"]), kibibytes(info["MemTotal"])
	for line := range strings.Lines(fsutil.Text(fmt.Sprintf("/proc/%d/cgroup", pid))) {
		switch fields := strings.SplitN(strings.TrimSpace(line), ":", 3); {
		case len(fields) < 3:
		case fields[1] == "":
			available, total = unifiedMemory.bound(fields[2], available, total)
		case strings.Contains(","+fields[1]+",", ",memory,"):
			available, total = legacyMemory.bound(fields[2], available, total)
		}
	}
	return available, total
}

// bound lowers the figures to what a group and its ancestors allow. The page cache can be reclaimed, so it counts as free.
func (f memoryFiles) bound(group string, available, total int64) (int64, int64) {
	hostTotal := total
	for group = path.Clean("/" + group); ; group = path.Dir(group) {
		dir := path.Join(f.mount, group)
		if limit := readCount(path.Join(dir, f.limit)); limit > 0 && limit < hostTotal {
			stat := Counters(path.Join(dir, "memory.stat"))
			cached := stat[f.statPrefix+"active_file"] + stat[f.statPrefix+"inactive_file"]
			available, total = min(available, limit-readCount(path.Join(dir, f.usage))+cached), min(total, limit)
		}
		if group == "/" {
			return available, total
		}
	}
}

// Counters reads a cgroup's file of "name count" lines. A missing file has none.
func Counters(file string) map[string]int64 {
	counters := map[string]int64{}
	for line := range strings.Lines(fsutil.Text(file)) {
		name, count, _ := strings.Cut(strings.TrimSpace(line), " ")
		counters[name], _ = strconv.ParseInt(count, 10, 64)
	}
	return counters
}

// readCount is 0 for a file that is missing or says "max".
func readCount(file string) int64 {
	count, _ := strconv.ParseInt(fsutil.Text(file), 10, 64)
	return count
}

// PrivateMemory is ProcessMemory's Private, from the kernel's counter and without a walk of the page tables.
func PrivateMemory(pid int) int64 {
	return statusBytes(pid, "RssAnon")
}

// WrittenMemory is PrivateMemory with what has been swapped out.
func WrittenMemory(pid int) int64 { return statusBytes(pid, "RssAnon", "VmSwap") }

// EverWrittenMemory estimates WrittenMemory as it would be if the process had given nothing back.
func EverWrittenMemory(pid int) int64 {
	belowPeak := statusBytes(pid, "VmHWM") - statusBytes(pid, "VmRSS")
	// The peak misses pages that were written at different times, and a count of faults misses huge pages.
	const minorFaults = 7 // counted from the field after the name
	stat := fsutil.Text(fmt.Sprintf("/proc/%d/stat", pid))
	var faults int64
	if fields := strings.Fields(stat[strings.LastIndex(stat, ")")+1:]); len(fields) > minorFaults {
		faults, _ = strconv.ParseInt(fields[minorFaults], 10, 64)
	}
	return max(WrittenMemory(pid)+belowPeak, faults*int64(os.Getpagesize()))
}

// statusBytes adds up sizes of a process, without parsing the other sixty lines.
func statusBytes(pid int, names ...string) (total int64) {
	status := fsutil.Text(fmt.Sprintf("/proc/%d/status", pid))
	for _, name := range names {
		_, rest, _ := strings.Cut(status, "\n"+name+":")
		value, _, _ := strings.Cut(rest, "\n")
		total += kibibytes(strings.TrimSpace(value))
	}
	return total
}
