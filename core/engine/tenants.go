package engine

import (
	"context"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/cluster/quota"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm/admission"
)

func (e *Engine) newController() *admission.Controller {
	limits := e.Config.Limits
	return admission.NewController(admission.Options{
		Quota: func(owner string) tenant.Quota { return e.Tenants.SettingsOf(owner).Quota }, MaxQueued: limits.Queued,
		CheckDisk: func(owner string) error { return e.Tenants.ChargeDisk(owner, 0) },
		Memory: admission.Memory{
			Host: host.Headroom, Private: host.PrivateMemory,
			ChildReserve: limits.ChildReserveBytes, HostReserve: limits.HostReserveBytes, Budget: limits.MemoryBytes,
		},
	})
}

// CreateTenant adds a tenant, unless nothing would keep its guests from the others'.
func (e *Engine) CreateTenant(name string, settings tenant.Settings) (tenant.Tenant, tenant.Issued, error) {
	if e.LoopbackOnly() {
		return tenant.Tenant{}, tenant.Issued{}, errdefs.Unsupported.Errorf("refusing to create a tenant, because guests are emulated and that is not a security boundary. " +
			"Give those whom you trust an SSH tunnel (ssh -L PORT:127.0.0.1:PORT HOST), or set require_kvm to false")
	}
	return e.Tenants.Create(name, settings)
}

// CheckUnpack refuses a tenant's pack unless VMMs are jailed: its device state
// is the sender's own work, and can name any file that the VMM could open.
func (e *Engine) CheckUnpack(ctx context.Context) error {
	if e.Backends.Emulated() || e.Backends.Hypervisor.Info.GetConfines() { // emulation promises nothing anyway
		return nil
	}
	return tenant.RequireAdmin(ctx, "unpacking, while VMMs run in no jail,")
}

// UpdateTenant changes a tenant's settings. Its network policy applies to running sandboxes at once, and its quota to the next call.
func (e *Engine) UpdateTenant(ctx context.Context, name string, edit func(*tenant.Settings)) (tenant.Tenant, error) {
	updated, err := e.Tenants.Update(name, edit)
	if err != nil {
		return updated, err
	}
	return updated, e.Local.ApplyTenantPolicy(context.WithoutCancel(ctx), name)
}

// Usage is what an owner has at the moment.
type Usage struct {
	admission.Standing
	Paused, Failed int
	// DiskBytes is not counted for the administrator.
	DiskBytes int64
}

// Usage describes one owner.
func (e *Engine) Usage(owner string) Usage {
	counts := e.Local.Count(func(each string) bool { return each == owner })
	standing, elsewhere := e.Admission.Standing(owner), quota.Share{}
	if e.Cluster != nil {
		elsewhere = e.Cluster.Quotas.Elsewhere(owner)
	}
	standing.Use = standing.Plus(elsewhere.Use)
	return Usage{standing, counts[sandbox.Paused] + elsewhere.Paused, counts[sandbox.Failed] + elsewhere.Failed, e.Tenants.DiskBytes(owner) + elsewhere.DiskBytes}
}
