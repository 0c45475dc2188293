package client

import (
	"context"
	"fmt"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
)

const tenants = "/v1/tenants"

// CreateTenant adds a tenant. The reply has its token, which is never shown again.
func (c operatorCalls) CreateTenant(ctx context.Context, request api.TenantRequest) (api.Tenant, error) {
	return call[api.Tenant](ctx, c.transport, http.MethodPost, tenants, request)
}

// Tenants lists the tenants, with their usage.
func (c operatorCalls) Tenants(ctx context.Context) ([]api.Tenant, error) {
	return call[[]api.Tenant](ctx, c.transport, http.MethodGet, tenants, nil)
}

// Tenant describes a tenant.
func (c operatorCalls) Tenant(ctx context.Context, name string) (api.Tenant, error) {
	return call[api.Tenant](ctx, c.transport, http.MethodGet, tenants+segment(name), nil)
}

// UpdateTenant changes a tenant's quota or network policy.
func (c operatorCalls) UpdateTenant(ctx context.Context, name string, patch api.TenantPatch) (api.Tenant, error) {
	return call[api.Tenant](ctx, c.transport, http.MethodPatch, tenants+segment(name), patch)
}

// DeleteTenant erases all that a tenant owns.
func (c operatorCalls) DeleteTenant(ctx context.Context, name string) error {
	return c.transport.do(ctx, http.MethodDelete, tenants+segment(name), nil)
}

// IssueToken gives a tenant another token.
func (c operatorCalls) IssueToken(ctx context.Context, name string, request api.TokenRequest) (api.Token, error) {
	return call[api.Token](ctx, c.transport, http.MethodPost, tenants+segment(name)+"/tokens", request)
}

// RevokeToken ends one of a tenant's tokens, and the calls in flight with it.
func (c operatorCalls) RevokeToken(ctx context.Context, name, id string) error {
	return c.transport.do(ctx, http.MethodDelete, tenants+segment(name)+"/tokens"+segment(id), nil)
}

// ShareSnapshot lets every tenant use one of the administrator's snapshots, or ends that.
func (c operatorCalls) ShareSnapshot(ctx context.Context, tag string, shared bool) (api.Snapshot, error) {
	return call[api.Snapshot](ctx, c.transport, http.MethodPatch, snapshots+segment(tag), api.SnapshotPatch{Shared: shared})
}

// Capacity says what is free, on the host and for the caller.
func (c operatorCalls) Capacity(ctx context.Context) (api.Capacity, error) {
	return call[api.Capacity](ctx, c.transport, http.MethodGet, "/v1/capacity", nil)
}

// Nodes lists a cluster's nodes. A host that is alone has none.
func (c operatorCalls) Nodes(ctx context.Context) ([]api.Node, error) {
	return call[[]api.Node](ctx, c.transport, http.MethodGet, "/v1/nodes", nil)
}

// Drain hands the sandboxes of the node that answers to other nodes.
func (c operatorCalls) Drain(ctx context.Context, request api.DrainRequest) (api.DrainResult, error) {
	return call[api.DrainResult](ctx, c.transport, http.MethodPost, "/v1/daemon/drain", request)
}

// Pools lists the warm pools.
func (c operatorCalls) Pools(ctx context.Context) ([]api.Pool, error) {
	return call[[]api.Pool](ctx, c.transport, http.MethodGet, "/v1/pools", nil)
}

// SetPoolSize says how many children of a snapshot to keep ready. It does not wait for them.
func (c operatorCalls) SetPoolSize(ctx context.Context, tag string, size int) (api.Pool, error) {
	return call[api.Pool](ctx, c.transport, http.MethodPut, "/v1/pools"+segment(tag), api.PoolRequest{Size: size})
}

// DiskUsage says what takes the space in the daemon's data directory.
func (c operatorCalls) DiskUsage(ctx context.Context) (api.DiskUsage, error) {
	return call[api.DiskUsage](ctx, c.transport, http.MethodGet, "/v1/usage", nil)
}

// Prune frees what nothing needs, and lists that.
func (c operatorCalls) Prune(ctx context.Context, request api.PruneRequest) (api.Pruned, error) {
	return call[api.Pruned](ctx, c.transport, http.MethodPost, "/v1/prune", request)
}

// Collect removes from a store what no snapshot or stored sandbox needs.
func (c operatorCalls) Collect(ctx context.Context, request api.CollectRequest) (api.Collected, error) {
	return call[api.Collected](ctx, c.transport, http.MethodPost, "/v1/gc", request)
}

// DaemonLog returns the end of the daemon's log, from the offset of an earlier reply or 0.
func (c operatorCalls) DaemonLog(ctx context.Context, offset int64) (api.Log, error) {
	return call[api.Log](ctx, c.transport, http.MethodGet, fmt.Sprint("/v1/daemon/log?offset=", offset), nil)
}

// Console is DaemonLog for a sandbox's kernel and VMM.
func (c operatorCalls) Console(ctx context.Context, id string, offset int64) (api.Log, error) {
	return call[api.Log](ctx, c.transport, http.MethodGet, fmt.Sprint(sandboxes, segment(id), "/console?offset=", offset), nil)
}
