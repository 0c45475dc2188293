package vm

import (
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// groupsFile lists an instance's cgroups, since a later daemon may itself be in another.
const groupsFile = "cgroups"

func groupName(id string) string { return "forkd-" + id }

// CheckLimits says why limits cannot be enforced, if so.
func (r *Runner) CheckLimits(limits cgroup.Limits) error {
	if limits == (cgroup.Limits{}) {
		return nil
	}
	if vmm := r.backends.Hypervisor; !vmm.Info.GetCgroups() {
		return errdefs.Unsupported.Errorf("the hypervisor %s cannot enforce memory_limit_mib or cpu_limit", vmm.Name)
	}
	_, err := r.Groups.Locate(groupName(""), limits)
	return err
}

// UnsetLimits are for an instance that gets its limits later, through Limit.
func (r *Runner) UnsetLimits() cgroup.Limits {
	if !r.backends.Hypervisor.Info.GetCgroups() {
		return cgroup.Limits{}
	}
	return r.Groups.Unset()
}

// Limit is for an instance that was started with UnsetLimits.
func (r *Runner) Limit(id string, limits cgroup.Limits) error {
	if limits == (cgroup.Limits{}) {
		return nil
	}
	return r.Groups.Create(groupName(id), limits)
}

// confine records the groups before it makes them.
func (r *Runner) confine(id string, limits cgroup.Limits) (*hypervisor.Confinement, error) {
	confinement, err := r.Jails.assign(id)
	if err != nil || limits == (cgroup.Limits{}) {
		return confinement, err
	}
	group, err := r.Groups.Locate(groupName(id), limits)
	if err == nil {
		err = os.WriteFile(filepath.Join(r.dir, id, groupsFile), []byte(strings.Join(group, "\n")), 0o600)
	}
	if err == nil {
		err = r.Groups.Create(groupName(id), limits)
	}
	confinement.Cgroups = group
	return confinement, err
}

func (r *Runner) groupOf(id string) (group cgroup.Group) {
	listed, _ := os.ReadFile(filepath.Join(r.dir, id, groupsFile)) // most have none
	for directory := range strings.SplitSeq(string(listed), "\n") {
		if filepath.Base(directory) == groupName(id) {
			group = append(group, directory)
		}
	}
	return group
}

// BlameLimit replaces the failure of an instance that was killed for its memory. It is for before Halt.
func (r *Runner) BlameLimit(id string, limits cgroup.Limits, failure error) error {
	if limits.MemoryMiB > 0 && r.groupOf(id).RanOutOfMemory() {
		return errdefs.Conflict.Errorf("its VMM ran out of memory and was killed: memory_limit_mib is %d", limits.MemoryMiB)
	}
	return failure
}

// chargeFreshness is how long a file is taken to stay in the page cache. Looking costs a tenth of a spawn.
const chargeFreshness = time.Minute

// harmlessShare is the part of its limit, one in so many, that a child may be charged for shared pages.
const harmlessShare = 4

// ChargeShared reads a snapshot's memory into the page cache. A page there counts against whoever
// first reads it, and that must not crowd one child with a limit. It is only an economy, so it cannot fail.
func (r *Runner) ChargeShared(view *memory.View, limitMiB int64) {
	key := struct {
		path     string
		limitMiB int64
	}{view.GetFile(), limitMiB}
	if _, fresh := r.charged.LoadOrStore(key, true); fresh {
		return
	}
	time.AfterFunc(chargeFreshness, func() { r.charged.Delete(key) })
	file, err := os.Open(key.path)
	if err != nil {
		return
	}
	defer file.Close()
	// A fork's memory is a new file, so reading it costs several spawns. The kernel takes back what a child is charged for before it kills.
	if extents, err := layer.DataExtents(file); err == nil && layer.Total(extents) > limitMiB<<20/harmlessShare {
		_ = layer.Preload(file)
	}
}
