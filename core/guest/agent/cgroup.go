package agent

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// The agent stays in the root group. All that users run is under the workload
// group, whose limits keep back what the agent needs to answer.
const (
	cgroupRoot  = "/sys/fs/cgroup"
	workloadDir = cgroupRoot + "/workload"
	controllers = "+cpu +memory +pids"
	// agentReserve is memory kept for the agent's buffers and the kernel.
	agentReserve = 32 << 20
	// workloadWeight is against the 100 of each of the agent's threads.
	workloadWeight = 10
	killTimeout    = 10 * time.Second
)

func createCgroups() error {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return err
	}
	free := int64(info.Freeram) * int64(info.Unit)
	return errors.Join(
		writeSetting(cgroupRoot, "cgroup.subtree_control", controllers),
		os.Mkdir(workloadDir, 0o755),
		writeSetting(workloadDir, "cgroup.subtree_control", controllers),
		// Page tables and the kernel's own reserves grow with the guest.
		writeSetting(workloadDir, "memory.max", max(free-agentReserve-free/64, free/2)),
		writeSetting(workloadDir, "pids.max", workloadTasks()),
		writeSetting(workloadDir, "cpu.weight", workloadWeight),
	)
}

// workloadTasks is the most processes and threads of all commands together:
// half of what the kernel allows, which follows the guest's memory.
func workloadTasks() int {
	limit := 32768
	if text, err := os.ReadFile("/proc/sys/kernel/threads-max"); err == nil {
		if threads, err := strconv.Atoi(string(bytes.TrimSpace(text))); err == nil {
			limit = min(limit, threads)
		}
	}
	return limit / 2
}

func writeSetting(dir, name string, value any) error {
	return os.WriteFile(filepath.Join(dir, name), fmt.Append(nil, value), 0)
}

// cgroup is the directory of one command's group, which nothing that it starts can leave by accident.
type cgroup string

func cgroupOf(pid int) cgroup {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	_, path, _ := bytes.Cut(text, []byte("0::"))
	return cgroup(cgroupRoot + string(bytes.TrimSpace(path)))
}

// counter reads one line of an events file, or 0.
func (g cgroup) counter(file, name string) int {
	text, _ := os.ReadFile(filepath.Join(string(g), file))
	for line := range bytes.Lines(text) {
		if value, ok := bytes.CutPrefix(line, []byte(name+" ")); ok {
			count, _ := strconv.Atoi(string(bytes.TrimSpace(value)))
			return count
		}
	}
	return 0
}

func (g cgroup) oomKills() int { return g.counter("memory.events", "oom_kill") }

// kill ends every process of the group, and waits until their ports and files are free.
func (g cgroup) kill() {
	if writeSetting(string(g), "cgroup.kill", 1) != nil {
		return
	}
	for began := time.Now(); g.counter("cgroup.events", "populated") > 0 && time.Since(began) < killTimeout; {
		time.Sleep(2 * time.Millisecond)
	}
}

// remove reports false while the group has processes.
func (g cgroup) remove() bool { return !errors.Is(unix.Rmdir(string(g)), unix.EBUSY) }

// pids lists the processes of the group and of those below it.
func (g cgroup) pids() (pids []int) {
	text, _ := os.ReadFile(string(g) + "/cgroup.procs")
	for field := range bytes.FieldsSeq(text) {
		pid, _ := strconv.Atoi(string(field))
		pids = append(pids, pid)
	}
	for _, child := range g.children() {
		pids = append(pids, child.pids()...)
	}
	return pids
}

func (g cgroup) children() (children []cgroup) {
	// Listing a group's many files is slow, and its count of links tells whether it has subgroups.
	var status unix.Stat_t
	if unix.Stat(string(g), &status) != nil || status.Nlink <= 2 {
		return nil
	}
	entries, _ := os.ReadDir(string(g))
	for _, entry := range entries {
		if entry.IsDir() {
			children = append(children, g+"/"+cgroup(entry.Name()))
		}
	}
	return children
}
