package cgroup

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/cgroups/v3/cgroup2"

	"github.com/forkd/forkd/core/base/fsutil"
)

// daemonLeaf holds the plugins and, without a configured parent, the daemon, since a group cannot both hold processes and limit its children.
const daemonLeaf = "forkd-daemon"

// unified is cgroup v2.
type unified struct {
	parent   string
	unusable error
}

func openUnified(vacate func(group string) error) unified {
	own, err := cgroup2.NestedGroupPath("")
	switch {
	case err != nil:
		return unified{unusable: err}
	case path.Base(own) == daemonLeaf:
		return unified{parent: path.Dir(own)}
	case !fsutil.Exists(path.Join(mountPoint, own, "cgroup.type")): // the host's root, which alone may do both
		return unified{parent: own}
	}
	return unified{parent: own, unusable: vacate(path.Join(mountPoint, own))}
}

func checkAlone(group string) error {
	if !slices.Equal(words(group, "cgroup.procs"), []string{strconv.Itoa(os.Getpid())}) {
		return fmt.Errorf("forkd shares the cgroup %s with other processes; %s", group, delegationAdvice)
	}
	return nil
}

// stepDown moves no process but this one.
func stepDown(group string) error {
	if err := checkAlone(group); err != nil {
		return err
	}
	leaf := path.Join(group, daemonLeaf)
	err := os.MkdirAll(leaf, 0o755)
	if err == nil {
		err = os.WriteFile(path.Join(leaf, "cgroup.procs"), []byte(strconv.Itoa(os.Getpid())), 0)
	}
	if err != nil {
		return fmt.Errorf("%w; %s", err, delegationAdvice)
	}
	return nil
}

func words(group, file string) []string { return strings.Fields(fsutil.Text(path.Join(group, file))) }

func (u unified) directory(controller string) (string, error) {
	directory := path.Join(mountPoint, u.parent)
	if u.unusable == nil && !slices.Contains(words(directory, "cgroup.controllers"), controller) {
		return "", fmt.Errorf("the cgroup %s lacks the controller %s; %s", directory, controller, delegationAdvice)
	}
	return directory, u.unusable
}

func (u unified) create(name string, limits Limits, maxThreads int64, controllers []string) error {
	resources := &cgroup2.Resources{}
	if limits.MemoryMiB > 0 {
		resources.Memory = &cgroup2.Memory{Max: new(limits.MemoryMiB << 20)}
	} else if limits.MemoryMiB < 0 {
		resources.Memory = &cgroup2.Memory{}
	}
	if quota, period := limits.cpuQuota(); quota > 0 {
		resources.CPU = &cgroup2.CPU{Max: cgroup2.NewCPUMax(&quota, &period)}
	} else if quota < 0 {
		resources.CPU = &cgroup2.CPU{}
	}
	if slices.Contains(controllers, "pids") {
		resources.Pids = &cgroup2.Pids{Max: maxThreads}
	}
	group := path.Join(u.parent, name)
	if err := os.MkdirAll(path.Join(mountPoint, group), 0o755); err != nil {
		return err
	}
	// NewManager enables the controllers in every ancestor, and each of those writes makes the kernel visit all groups below.
	enabled := words(path.Join(mountPoint, group), "cgroup.controllers")
	if slices.ContainsFunc(controllers, func(controller string) bool { return !slices.Contains(enabled, controller) }) {
		if _, err := cgroup2.NewManager(mountPoint, group, resources); err != nil {
			return err
		}
	}
	// Otherwise the excess would go to swap. A kernel without swap has no such file.
	if limits.MemoryMiB > 0 && fsutil.Exists(path.Join(mountPoint, group, "memory.swap.max")) {
		resources.Memory.Swap = new(int64(0))
	}
	manager, err := cgroup2.Load(group, cgroup2.WithMountpoint(mountPoint))
	if err != nil {
		return err
	}
	return manager.Update(resources)
}
