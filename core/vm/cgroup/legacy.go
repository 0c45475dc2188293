package cgroup

import (
	"fmt"
	"path"
	"slices"

	"github.com/containerd/cgroups/v3/cgroup1"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/forkd/forkd/core/base/fsutil"
)

// legacy is cgroup v1, which has the controllers on a hybrid host too.
type legacy struct {
	// own gives the daemon's groups. Looking them up reads the table of mounts once for each controller.
	own cgroup1.Path
}

func (l legacy) directory(controller string) (string, error) {
	own, err := l.own(cgroup1.Name(controller))
	directory := path.Join(mountPoint, controller, own)
	if err != nil || !fsutil.Exists(path.Join(directory, "cgroup.procs")) {
		return "", fmt.Errorf("the cgroup controller %s is not mounted", controller)
	}
	return directory, nil
}

func (l legacy) create(name string, limits Limits, maxThreads int64, controllers []string) error {
	resources := &specs.LinuxResources{}
	available := map[string]cgroup1.Subsystem{"memory": cgroup1.NewMemory(mountPoint), "cpu": cgroup1.NewCpu(mountPoint), "pids": cgroup1.NewPids(mountPoint)}
	var subsystems []cgroup1.Subsystem
	for _, controller := range controllers {
		subsystems = append(subsystems, available[controller])
	}
	if limits.MemoryMiB > 0 {
		resources.Memory = &specs.LinuxMemory{Limit: new(limits.MemoryMiB << 20), Swappiness: new(uint64(0))}
		if own, _ := l.directory("memory"); fsutil.Exists(path.Join(own, "memory.memsw.limit_in_bytes")) {
			resources.Memory.Swap = resources.Memory.Limit // memory and swap together
		}
	}
	if quota, period := limits.cpuQuota(); quota > 0 {
		resources.CPU = &specs.LinuxCPU{Quota: &quota, Period: &period}
	}
	if slices.Contains(controllers, "pids") {
		resources.Pids = &specs.LinuxPids{Limit: &maxThreads}
	}
	nested := func(controller cgroup1.Name) (string, error) {
		own, err := l.own(controller)
		return path.Join(own, name), err
	}
	_, err := cgroup1.New(nested, resources, cgroup1.WithHierarchy(func() ([]cgroup1.Subsystem, error) { return subsystems, nil }))
	return err
}
