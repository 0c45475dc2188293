package host

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// ProcessUser returns a process's real uid, or 0 if it has ended.
func ProcessUser(pid int) (uid uint32) {
	_, _ = fmt.Sscan(procFields(fmt.Sprintf("/proc/%d/status", pid))["Uid"], &uid)
	return uid
}

// SeccompFilters is the most filters that any of a process's threads is under.
func SeccompFilters(pid int) (most int) {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
	for _, thread := range threads {
		fields := procFields(thread)
		// Before Linux 5.9 there is only the mode.
		count, _ := strconv.Atoi(cmp.Or(fields["Seccomp_filters"], fields["Seccomp"]))
		most = max(most, count)
	}
	return most
}

// HasIDs reports whether this user namespace has count uids and gids from first on.
func HasIDs(first, count uint32) bool {
	covers := func(path string) bool {
		text, err := os.ReadFile(path)
		for line := range strings.Lines(string(text)) {
			var inside, outside, length uint64
			if _, err := fmt.Sscan(line, &inside, &outside, &length); err == nil && inside <= uint64(first) && uint64(first)+uint64(count) <= inside+length {
				return true
			}
		}
		return err != nil // a kernel without user namespaces
	}
	return covers("/proc/self/uid_map") && covers("/proc/self/gid_map")
}
