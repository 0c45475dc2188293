package rest

import (
	"cmp"
	"context"
	"net/http"
	"runtime"
	"slices"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/audit"
)

const (
	tenantsPath = "/v1/tenants"
	tenantPath  = tenantsPath + "/{name}"
)

type tokenInput struct {
	Name string `path:"name"`
	ID   string `path:"token_id"`
}

type tenantHandlers struct{ engine *engine.Engine }

func (h tenantHandlers) addRoutes(m *mux) {
	tenants := h.engine.Tenants
	registerJSON(m, route{"create-tenant", http.MethodPost, tenantsPath, "Add a tenant, and show its token once", http.StatusCreated}.with(m, adminOnly),
		func(ctx context.Context, in *body[api.TenantRequest]) (api.Tenant, error) {
			var settings tenant.Settings
			patchSettings(&settings, api.TenantPatch{Quota: in.Body.Quota, Network: in.Body.Network})
			created, issued, err := h.engine.CreateTenant(in.Body.Name, settings)
			if err != nil {
				return api.Tenant{}, err
			}
			audit.Of(ctx).Created = []string{created.Name, issued.ID}
			encoded := h.encodeTenant(created)
			encoded.Token = issued.Secret
			return encoded, nil
		})
	registerJSON(m, route{"list-tenants", http.MethodGet, tenantsPath, "List tenants, with their usage", 0}.with(m, adminOnly),
		func(context.Context, *none) ([]api.Tenant, error) {
			return encodeAll(tenants.List(), h.encodeTenant), nil
		})
	registerJSON(m, route{"get-tenant", http.MethodGet, tenantPath, "Describe a tenant", 0}.with(m, adminOnly),
		func(_ context.Context, in *nameInput) (api.Tenant, error) {
			found, err := tenants.Get(in.Name)
			return h.encodeTenant(found), err
		})
	registerJSON(m, route{"update-tenant", http.MethodPatch, tenantPath, "Change a tenant's quota or network policy", 0}.with(m, adminOnly),
		func(ctx context.Context, in *namedCall[api.TenantPatch]) (api.Tenant, error) {
			updated, err := h.engine.UpdateTenant(ctx, in.Name, func(settings *tenant.Settings) { patchSettings(settings, in.Body) })
			return h.encodeTenant(updated), err
		})
	register(m, route{"delete-tenant", http.MethodDelete, tenantPath, "Delete a tenant, and erase all that it owns", 0}.with(m, adminOnly), doing[nameInput](tenants.Delete))
	registerJSON(m, route{"issue-token", http.MethodPost, tenantPath + "/tokens", "Give a tenant another token", http.StatusCreated}.with(m, adminOnly),
		func(ctx context.Context, in *namedCall[*api.TokenRequest]) (api.Token, error) {
			issued, err := tenants.Issue(in.Name, valueOr(in.Body, api.TokenRequest{}).RevokeOthers)
			if err != nil {
				return api.Token{}, err
			}
			audit.Of(ctx).Created = []string{issued.ID}
			encoded := encodeToken(issued.Token)
			encoded.Token = issued.Secret
			return encoded, nil
		})
	register(m, route{"revoke-token", http.MethodDelete, tenantPath + "/tokens/{token_id}", "Revoke a token, and end its calls", 0}.with(m, adminOnly),
		func(_ context.Context, in *tokenInput) (*none, error) { return nil, tenants.Revoke(in.Name, in.ID) })
	registerJSON(m, route{"share-snapshot", http.MethodPatch, snapshotPath, "Let tenants use a snapshot, or end that", 0}.with(m, adminOnly),
		func(ctx context.Context, in *snapshotCall[api.SnapshotPatch]) (api.Snapshot, error) {
			summary, err := h.engine.Snapshots.Share(ctx, in.Tag, in.Body.Shared)
			return encodeSnapshot(summary), err
		})
	registerJSON(m, route{"capacity", http.MethodGet, "/v1/capacity", "What is free, on the host and for the caller", 0}, h.capacity)
}

func patchSettings(settings *tenant.Settings, patch api.TenantPatch) {
	quota := &settings.Quota
	patchLimit(&quota.Sandboxes, patch.MaxSandboxes, slices.Contains(patch.Unlimited, "max_sandboxes"))
	patchLimit(&quota.MemoryMiB, patch.MaxMemoryMiB, slices.Contains(patch.Unlimited, "max_memory_mib"))
	patchLimit(&quota.DiskMiB, patch.MaxDiskMiB, slices.Contains(patch.Unlimited, "max_disk_mib"))
	patchLimit(&quota.CPU, patch.MaxCPU, slices.Contains(patch.Unlimited, "max_cpu"))
	if patch.Network != nil {
		settings.Network = policy.Lists(*patch.Network)
	}
}

// patchLimit lets a value that is given win over its removal.
func patchLimit[T any](limit **T, given *T, remove bool) {
	if remove {
		*limit = nil
	}
	*limit = cmp.Or(given, *limit)
}

func (h tenantHandlers) encodeTenant(t tenant.Tenant) api.Tenant {
	return api.Tenant{
		Name: t.Name, CreatedAtUnix: t.CreatedAt.Unix(), Quota: encodeQuota(t.Quota), Network: api.Network(t.Network),
		Usage: encodeUsage(h.engine.Usage(t.Name)), Tokens: encodeAll(t.Tokens, encodeToken), Deleting: t.Deleting,
	}
}

func encodeToken(token tenant.Token) api.Token {
	return api.Token{ID: token.ID, CreatedAtUnix: token.CreatedAt.Unix()}
}

func encodeQuota(quota tenant.Quota) api.Quota {
	return api.Quota{MaxSandboxes: quota.Sandboxes, MaxMemoryMiB: quota.MemoryMiB, MaxDiskMiB: quota.DiskMiB, MaxCPU: quota.CPU}
}

func encodeUsage(usage engine.Usage) api.Usage {
	return api.Usage{
		Sandboxes: usage.Sandboxes, Paused: usage.Paused, Failed: usage.Failed, Queued: usage.Queued,
		MemoryMiB: usage.MemoryMiB, CPU: usage.CPU(), DiskBytes: usage.DiskBytes,
	}
}

func (h tenantHandlers) capacity(ctx context.Context, _ *none) (api.Capacity, error) {
	caller, host := tenant.Caller(ctx), h.engine.Admission.Capacity()
	quota, usage := h.engine.Tenants.SettingsOf(caller).Quota, encodeUsage(h.engine.Usage(caller))
	disk, err := fsutil.FreeSpace(h.engine.Config.DataDir)
	return api.Capacity{
		Host: api.HostCapacity{
			FreeSandboxes: host.Vacancies, FreeMemoryMiB: host.FreeBytes >> 20, FreeDiskMiB: disk >> 20, ChildReserveMiB: host.ReserveBytes >> 20, CPUs: runtime.NumCPU(),
			MemoryMiB: host.TotalBytes >> 20,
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
