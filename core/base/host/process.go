package host

import (
	"fmt"
	"os"
	"strings"
)

// ProcessUser returns a process's real uid, or 0 if it has ended.
func ProcessUser(pid int) (uid uint32) {
	_, _ = fmt.Sscan(procFields(fmt.Sprintf("/proc/%d/status", pid))["Uid"], &uid)
	return uid
}

// ProcessWritten returns the bytes that a process has written so far, or 0 if that cannot be learnt.
func ProcessWritten(pid int) (bytes int64) {
	_, _ = fmt.Sscan(procFields(fmt.Sprintf("/proc/%d/io", pid))["wchar"], &bytes)
	return bytes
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
