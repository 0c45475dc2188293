// Package host reads facts about the machine that forkd runs on.
package host

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/forkd/forkd/core/base/fsutil"
)

// CPUModel names the CPU closely enough to tell whether a snapshot can run on it.
func CPUModel() string {
	return fmt.Sprintf("%s (family %s, model %s)", cpuField("model name"), cpuField("cpu family"), cpuField("model"))
}

func cpuField(name string) string { return procFields("/proc/cpuinfo")[name] }

// KernelRelease is as uname -r prints it.
func KernelRelease() string { return fsutil.Text("/proc/sys/kernel/osrelease") }

// BootID differs in each life of the host. Its bytes end in a newline, and stored records depend on them.
var BootID = sync.OnceValues(func() ([]byte, error) { return os.ReadFile("/proc/sys/kernel/random/boot_id") })

// TotalMemory is the size of the host's memory in bytes.
func TotalMemory() int64 { return kibibytes(procFields("/proc/meminfo")["MemTotal"]) }

// Memory is what one process occupies.
type Memory struct {
	// Private is what it has written, and would free by ending.
	Private int64
	// Proportional (PSS) adds its share of the pages that it has in common with others.
	Proportional int64
}

// ProcessMemory returns zeros for a process that has ended.
func ProcessMemory(pid int) Memory {
	fields := procFields(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
	return Memory{Private: kibibytes(fields["Anonymous"]), Proportional: kibibytes(fields["Pss"])}
}

// ProcessGroups returns the ids of a process's supplementary groups.
func ProcessGroups(pid int) []string {
	return strings.Fields(procFields(fmt.Sprintf("/proc/%d/status", pid))["Groups"])
}

// procFields reads "name: value" lines up to the first empty one.
func procFields(path string) map[string]string {
	first, _, _ := strings.Cut(fsutil.Text(path), "\n\n")
	fields := map[string]string{}
	for line := range strings.Lines(first) {
		if name, value, ok := strings.Cut(line, ":"); ok {
			fields[strings.TrimSpace(name)] = strings.TrimSpace(value)
		}
	}
	return fields
}

func kibibytes(text string) int64 {
	count, _ := strconv.ParseInt(strings.TrimSuffix(text, " kB"), 10, 64)
	return count << 10
}

// IsVirtual reports whether this host is itself a guest.
func IsVirtual() bool { return slices.Contains(strings.Fields(cpuField("flags")), "hypervisor") }
