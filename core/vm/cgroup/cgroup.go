// Package cgroup limits a VMM's memory, CPU time and threads, in groups beneath the daemon's own or a configured one.
package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/containerd/cgroups/v3"
	"github.com/containerd/cgroups/v3/cgroup1"
	"github.com/containerd/cgroups/v3/cgroup2"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	mountPoint = "/sys/fs/cgroup"
	cpuPeriod  = 100 * time.Millisecond
	// emptyingTime is how long a group may take to let go of a process that has ended.
	emptyingTime = 5 * time.Second
)

// Limits are those of one VMM. 0 is none. So is a negative one, but it has its controller.
type Limits struct {
	MemoryMiB int64 `json:"memory_mib,omitempty"`
	// CPU is in CPUs.
	CPU float64 `json:"cpu,omitempty"`
}

func (l Limits) cpuQuota() (quota int64, period uint64) {
	return int64(l.CPU * float64(cpuPeriod.Microseconds())), uint64(cpuPeriod.Microseconds())
}

// hierarchy is one version of control groups.
type hierarchy interface {
	// directory is the daemon's group for a controller. It fails if that controller cannot be used.
	directory(controller string) (string, error)
	create(name string, limits Limits, maxThreads int64, controllers []string) error
}

// Host makes groups.
type Host struct {
	// MaxThreads applies to every group.
	MaxThreads int
	// Plugins is the directory of the group in which plugins start, or empty for the daemon's own. VMMs and helpers inherit it.
	Plugins   string
	hierarchy hierarchy
}

// Open may move this process into a group of its own, so call it before starting others.
// With a parent, this process stays where its service manager can end it, and all else goes there.
func Open(parent string) (Host, error) {
	if isLegacy := cgroups.Mode() != cgroups.Unified; parent != "" && isLegacy && os.Getenv("KUBERNETES_SERVICE_HOST") != "" {
		return Host{}, errdefs.Unsupported.Errorf("forkd's pod needs a host with cgroup v2, or its sandboxes would end with it")
	} else if parent == "" || isLegacy {
		return open(stepDown), nil
	}
	leaf := filepath.Join(parent, daemonLeaf)
	if _, err := cgroup2.NewManager(mountPoint, leaf, &cgroup2.Resources{CPU: &cgroup2.CPU{}, Memory: &cgroup2.Memory{}, Pids: &cgroup2.Pids{}}); err != nil {
		return Host{}, errdefs.Invalid.Errorf("cgroup_parent %s cannot be used: %w", parent, err)
	}
	return Host{Plugins: filepath.Join(mountPoint, leaf), hierarchy: unified{parent: parent}}, nil
}

// Check says why a daemon that was started as this process was could not enforce limits, if so. It changes nothing.
func Check(parent string) error {
	h := open(checkAlone)
	if parent != "" && cgroups.Mode() == cgroups.Unified {
		for !fsutil.Exists(filepath.Join(mountPoint, parent)) {
			parent = filepath.Dir(parent)
		}
		h.hierarchy = unified{parent: parent}
	}
	_, err := h.Locate("", Limits{MemoryMiB: 1, CPU: 1})
	return err
}

func open(vacate func(group string) error) Host {
	if cgroups.Mode() == cgroups.Unified {
		return Host{hierarchy: openUnified(vacate)}
	}
	return Host{hierarchy: legacy{own: cgroup1.NestedPath("")}}
}

// Group is the directories of one VMM's groups.
type Group []string

// Locate returns where Create would make a group, or why the limits cannot be enforced.
func (h Host) Locate(name string, limits Limits) (Group, error) {
	_, group, err := h.plan(name, limits)
	return group, err
}

func (h Host) plan(name string, limits Limits) (controllers []string, group Group, err error) {
	for _, wanted := range []struct {
		controller, field string
		set               bool
	}{{"memory", "memory_limit_mib", limits.MemoryMiB != 0}, {"cpu", "cpu_limit", limits.CPU != 0}, {"pids", "", limits != Limits{}}} {
		if !wanted.set {
			continue
		}
		parent, err := h.hierarchy.directory(wanted.controller)
		if err == nil && unix.Access(parent, unix.W_OK) != nil {
			err = fmt.Errorf("this user cannot write to %s; %s", parent, delegationAdvice)
		}
		if err != nil && wanted.field != "" {
			return nil, nil, errdefs.Unsupported.Errorf("%s cannot be enforced on this host: %w", wanted.field, err)
		} else if err == nil {
			controllers, group = append(controllers, wanted.controller), append(group, filepath.Join(parent, name))
		}
	}
	return controllers, slices.Compact(group), nil
}

const delegationAdvice = "give the daemon a cgroup of its own, as `systemd-run [--user] --scope -p Delegate=yes forkd serve` does"

// Unset returns limits that bound nothing, for a group that can be given any later.
func (h Host) Unset() (unset Limits) {
	if _, err := h.Locate("", Limits{MemoryMiB: -1}); err == nil {
		unset.MemoryMiB = -1
	}
	if _, err := h.Locate("", Limits{CPU: -1}); err == nil {
		unset.CPU = -1
	}
	return unset
}

// Create makes the group that Locate names, or gives one that was made Unset its limits.
func (h Host) Create(name string, limits Limits) error {
	controllers, _, err := h.plan(name, limits)
	if err == nil {
		err = h.hierarchy.create(name, limits, int64(h.MaxThreads), controllers)
	}
	return err
}

// RanOutOfMemory reports whether the kernel has killed one of the group's processes for lack of memory.
func (g Group) RanOutOfMemory() bool {
	return slices.ContainsFunc(g, func(directory string) bool {
		kills := func(file string) int64 { return host.Counters(filepath.Join(directory, file))["oom_kill"] }
		return kills("memory.events") > 0 || kills("memory.oom_control") > 0
	})
}

// reusableBytes is the most memory for which a group may still be charged when it goes to the next VMM.
const reusableBytes = 4 << 20

// IsReusable reports whether the group is as good as new: it has no process, hardly any memory, and no kill on its count.
func (g Group) IsReusable() bool {
	read := func(files ...string) (count int64, found bool) {
		for _, directory := range g {
			for _, file := range files {
				if count, err := strconv.ParseInt(fsutil.Text(filepath.Join(directory, file)), 10, 64); err == nil {
					return count, true
				}
			}
		}
		return 0, false
	}
	threads, counted := read("pids.current")
	charged, _ := read("memory.current", "memory.usage_in_bytes")
	return len(g) == 0 || (counted && threads == 0 && charged <= reusableBytes && !g.RanOutOfMemory())
}

// Remove is for after the processes have ended. It is safe to repeat.
func (g Group) Remove() error {
	for _, directory := range g {
		err := unix.Rmdir(directory)
		for began := time.Now(); errors.Is(err, unix.EBUSY) && time.Since(began) < emptyingTime; err = unix.Rmdir(directory) {
			time.Sleep(2 * time.Millisecond)
		}
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("removing the cgroup %s: %w", directory, err)
		}
	}
	return nil
}
