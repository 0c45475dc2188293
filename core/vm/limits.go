package vm

import (
	"cmp"
	"math"
	"os"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// CheckLimits says why limits cannot be enforced, if so.
func (l *Launcher) CheckLimits(limits cgroup.Limits) error {
	if limits == (cgroup.Limits{}) {
		return nil
	}
	if vmm := l.backends.Hypervisor; !vmm.Info.GetCgroups() {
		return errdefs.Unsupported.Errorf("the hypervisor %s cannot enforce memory_limit_mib or cpu_limit", vmm.Name)
	}
	_, err := l.Groups.Locate(groupPrefix, limits)
	return err
}

// UnsetLimits are for an instance that gets its limits later, at its checkout.
func (l *Launcher) UnsetLimits() cgroup.Limits {
	if !l.backends.Hypervisor.Info.GetCgroups() {
		return cgroup.Limits{}
	}
	return l.Groups.Unset()
}

// BlameLimit replaces the failure of an instance that was killed for its memory. It is for before Halt.
func (l *Launcher) BlameLimit(id string, failure error) error {
	if limits := l.accountOf(id).limits; limits.MemoryMiB > 0 && l.homes.groupOf(id).RanOutOfMemory() {
		return errdefs.Conflict.Errorf("its VMM ran out of memory and was killed: memory_limit_mib is %d", limits.MemoryMiB)
	}
	return failure
}

// chargeFreshness is how long a file is taken to stay in the page cache. Looking costs a tenth of a spawn.
const chargeFreshness = time.Minute

// harmlessShare is the part of its limit, one in so many, that a child may be charged for shared pages.
const harmlessShare = 4

// chargeShared reads a snapshot's memory into the page cache. A page there counts against whoever
// first reads it, and that must not crowd one child with a limit. It is only an economy, so it cannot fail.
func (l *Launcher) chargeShared(view *memory.View, limitMiB int64) {
	key := struct {
		path     string
		limitMiB int64
	}{view.GetFile(), limitMiB}
	if _, fresh := l.charged.LoadOrStore(key, true); fresh {
		return
	}
	time.AfterFunc(chargeFreshness, func() { l.charged.Delete(key) })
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

// Rates bound what a guest's devices carry in a second. 0 is no limit.
type Rates struct {
	DiskMiB        float64 `json:"disk_mib,omitempty"`
	DiskOperations int64   `json:"disk_operations,omitempty"`
	NetworkMiB     float64 `json:"network_mib,omitempty"`
}

// Or fills in what is not limited from other.
func (r Rates) Or(other Rates) Rates {
	return Rates{cmp.Or(r.DiskMiB, other.DiskMiB), cmp.Or(r.DiskOperations, other.DiskOperations), cmp.Or(r.NetworkMiB, other.NetworkMiB)}
}

func (r Rates) encode() *hypervisor.Rates {
	bytes := func(mib float64) int64 { return int64(math.Ceil(mib * (1 << 20))) }
	return &hypervisor.Rates{DiskBytes: bytes(r.DiskMiB), DiskOperations: r.DiskOperations, NetworkBytes: bytes(r.NetworkMiB)}
}

// CheckRates says why rates cannot be enforced, if so.
func (l *Launcher) CheckRates(rates Rates) error {
	switch vmm := l.backends.Hypervisor; {
	case (rates.DiskMiB > 0 || rates.DiskOperations > 0) && !vmm.Info.GetDiskRates():
		return errdefs.Unsupported.Errorf("the hypervisor %s cannot enforce disk_mib_per_sec or disk_iops", vmm.Name)
	case rates.NetworkMiB > 0 && !vmm.Info.GetNetworkRates():
		return errdefs.Unsupported.Errorf("the hypervisor %s cannot enforce network_mib_per_sec", vmm.Name)
	}
	return nil
}
