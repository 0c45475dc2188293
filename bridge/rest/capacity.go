package rest

import (
	"context"
	"runtime"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/tenant"
)

func (h tenantHandlers) capacity(ctx context.Context, _ *none) (api.Capacity, error) {
	caller, host := tenant.Caller(ctx), h.engine.Admission.Capacity()
	quota, usage := h.engine.Tenants.SettingsOf(caller).Quota, encodeUsage(h.engine.Usage(caller))
	disk, err := fsutil.FreeSpace(h.engine.Config.DataDir)
	return api.Capacity{
		Host: api.HostCapacity{
			FreeSandboxes: host.Vacancies, FreeMemoryMiB: host.FreeBytes >> 20, FreeDiskMiB: disk >> 20, ChildReserveMiB: host.ReserveBytes >> 20, CPUs: runtime.NumCPU(),
		},
		Tenant: api.TenantCapacity{
			Name: nullIfZero(caller), Quota: encodeQuota(quota), Usage: usage,
			FreeSandboxes: left(quota.Sandboxes, usage.Sandboxes), FreeMemoryMiB: left(quota.MemoryMiB, usage.MemoryMiB),
			FreeDiskMiB: left(quota.DiskMiB, (usage.DiskBytes+1<<20-1)>>20), FreeCPU: left(quota.CPU, usage.CPU),
		},
	}, err
}

func left[T int | int64 | float64](limit *T, used T) *T {
	if limit == nil {
		return nil
	}
	return new(max(*limit-used, 0))
}
