package rest

import (
	"context"
	"maps"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant/audit"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/cgroup"
)

const sandboxPath = "/v1/sandboxes/{id}"

type sandboxInput struct {
	ID string `path:"id"`
}

type sandboxCall[Request any] struct {
	ID   string `path:"id"`
	Body Request
}

// LabelFilter is exported for the same reason as DeleteFlags.
type LabelFilter struct {
	Label []string `query:"label,explode" doc:"key=value; all must match"`
}

type spawnInput struct {
	NoRemakeWait bool `header:"Forkd-No-Remake-Wait" doc:"If the snapshot is stale, start its remake and answer 409 at once. Follow the snapshot's log, and call again"`
	Body         api.SpawnRequest
}

func addSandboxRoutes(m *mux, e *engine.Engine) {
	registerJSON(m, route{"list-sandboxes", http.MethodGet, "/v1/sandboxes", "List sandboxes", 0},
		func(ctx context.Context, in *LabelFilter) ([]api.Sandbox, error) {
			labels, err := label.Parse(in.Label)
			if err != nil {
				return nil, err
			}
			return encodeAll(e.Sandboxes.List(ctx, sandbox.Query{Labels: labels, Measured: true}), encodeSandbox), nil
		})
	registerJSON(m, route{"spawn", http.MethodPost, "/v1/sandboxes", "Start children of a snapshot: all or none", http.StatusCreated},
		func(ctx context.Context, in *spawnInput) ([]api.Sandbox, error) {
			children, err := e.Spawn(ctx, in.Body.SnapshotTag, decodeSpec(in.Body.ChildOptions), engine.SpawnOptions{NoRemakeWait: in.NoRemakeWait})
			return encodeChildren(ctx, children), err
		})
	registerJSON(m, route{"renew-leases", http.MethodPost, "/v1/sandboxes/renew", "Renew the leases of sandboxes", 0},
		func(ctx context.Context, in *body[api.RenewRequest]) (api.RenewResult, error) {
			return api.RenewResult{Missing: e.Sandboxes.Renew(ctx, in.Body.IDs)}, nil
		})
	registerJSON(m, route{"get-sandbox", http.MethodGet, sandboxPath, "Describe a sandbox", 0}, answering[sandboxInput](e.Sandboxes.Get, encodeSandbox))
	registerJSON(m, route{"update-sandbox", http.MethodPatch, sandboxPath, "Change a sandbox's settings", 0},
		func(ctx context.Context, in *sandboxCall[api.SandboxPatch]) (api.Sandbox, error) {
			return encoded(e.Sandboxes.Update(ctx, in.ID, decodeSettings(in.Body)))
		})
	register(m, route{"kill-sandbox", http.MethodDelete, sandboxPath, "End a sandbox and erase its disk", 0}, doing[sandboxInput](e.Sandboxes.Kill))
}

func encodeChildren(ctx context.Context, children []sandbox.Status) []api.Sandbox {
	audit.Of(ctx).Created = encodeAll(children, func(child sandbox.Status) string { return child.ID })
	return encodeAll(children, encodeSandbox)
}

func decodeSpec(options api.ChildOptions) sandbox.Request {
	return sandbox.Request{
		Count: valueOr(options.N, 1), Env: options.Env, Reseed: options.Reseed, Cold: options.Cold, Tentative: options.Tentative, Wait: optionalDuration(options.WaitSecs),
		Size:    snapshot.Size{VCPUs: valueOr(options.VCPUs, 0), MemoryMiB: valueOr(options.MemoryMiB, 0), DiskMiB: valueOr(options.DiskMiB, 0)},
		Limits:  cgroup.Limits{MemoryMiB: valueOr(options.MemoryLimitMiB, 0), CPU: valueOr(options.CPULimit, 0)},
		Rates:   vm.Rates{DiskMiB: valueOr(options.DiskMiBPerSec, 0), DiskOperations: valueOr(options.DiskIOPS, 0), NetworkMiB: valueOr(options.NetworkMiBPerSec, 0)},
		Volumes: decodeMounts(options.Volumes), SelfForkLimit: options.SelfForkLimit, Preemptible: options.Preemptible,
		Settings: decodeSettings(api.SandboxPatch{
			TTLSecs: options.TTLSecs, IdlePauseSecs: options.IdlePauseSecs, LeaseSecs: options.LeaseSecs, Labels: options.Labels,
			Network: options.Network, Secrets: options.Secrets, Checkpoints: options.Checkpoints,
		}),
	}
}

func decodeSettings(patch api.SandboxPatch) sandbox.Settings {
	return sandbox.Settings{
		Labels: patch.Labels, TTL: optionalDuration(patch.TTLSecs), IdlePause: optionalDuration(patch.IdlePauseSecs), Lease: optionalDuration(patch.LeaseSecs),
		Network: (*sandbox.Network)(patch.Network), Secrets: decodeSecrets(patch.Secrets), Checkpoints: (*int)(patch.Checkpoints),
	}
}

func encoded(status sandbox.Status, err error) (api.Sandbox, error) {
	return encodeSandbox(status), err
}

func encodeSandbox(status sandbox.Status) api.Sandbox {
	labels := map[string]string{}
	maps.Copy(labels, status.Labels)
	return api.Sandbox{
		ID: status.ID, Tenant: status.Tenant, SnapshotTag: status.SnapshotTag, State: string(status.State), Reason: nullIfZero(status.Reason), Warning: status.Warning,
		CreatedAtUnix: status.CreatedAt.Unix(), Isolation: status.Isolation, Hypervisor: status.Hypervisor,
		VCPUs: status.VCPUs, MemoryMiB: status.MemoryMiB, DiskMiB: status.DiskMiB, Services: status.Services,
		Node: status.Node, Stored: status.Ownership == sandbox.Stored,
		Labels: labels, Epoch: status.Epoch, Pooled: status.Pooled, Pid: nullIfZero(status.Pid),
		MemoryPrivateBytes: status.Memory.Private, MemoryPSSBytes: status.Memory.Proportional,
		ForkedFrom: nullIfZero(status.ForkedFrom), HasBranched: status.Branches > 0, BranchCount: status.Branches,
		ForkedAfter: status.ForkedAfter, Tentative: status.Tentative, Preemptible: status.Preemptible, Checkpoints: status.Checkpoints,
		SelfForkLimit: status.Family.Limit, SelfForkIndex: status.Family.Index,
		ExpiresAtUnix: nullIfZero(unixSeconds(status.ExpiresAt)), IdlePauseSecs: nullIfZero(status.IdlePause.Seconds()),
		LeaseSecs: nullIfZero(status.Lease.Seconds()), AbandonedAtUnix: nullIfZero(unixSeconds(status.AbandonedAt)),
		Network: api.Network(status.Network), Secrets: encodeSecrets(status.Secrets), Volumes: encodeAll(status.Volumes, encodeMount),
		MemoryLimitMiB: nullIfZero(status.Limits.MemoryMiB), CPULimit: nullIfZero(status.Limits.CPU),
		DiskMiBPerSec: nullIfZero(status.Rates.DiskMiB), DiskIOPS: nullIfZero(status.Rates.DiskOperations), NetworkMiBPerSec: nullIfZero(status.Rates.NetworkMiB),
		// Programs written for the Rust forkd expect host:port.
		GuestAddr: status.ID + ":8888",
	}
}
