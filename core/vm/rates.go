package vm

import (
	"cmp"
	"math"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/hypervisor"
)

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
