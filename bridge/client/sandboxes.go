package client

import (
	"context"
	"net/http"
	"net/url"

	"github.com/forkd/forkd/bridge/api"
)

// Spawn starts children of a snapshot: all or none.
func (c *Client) Spawn(ctx context.Context, request api.SpawnRequest) ([]api.Sandbox, error) {
	return startChildren(ctx, c, sandboxes, request)
}

// Sandboxes lists the sandboxes that have all the key=value labels.
func (c *Client) Sandboxes(ctx context.Context, labels ...string) ([]api.Sandbox, error) {
	return call[[]api.Sandbox](ctx, c.transport, http.MethodGet, sandboxes+"?"+url.Values{"label": labels}.Encode(), nil)
}

// Sandbox describes a sandbox.
func (c *Client) Sandbox(ctx context.Context, id string) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, c.transport, http.MethodGet, sandboxes+segment(id), nil)
}

// Kill ends a sandbox and erases its disk.
func (c *Client) Kill(ctx context.Context, id string) error {
	return c.transport.do(ctx, http.MethodDelete, sandboxes+segment(id), nil)
}

// Exec runs a program. If ctx ends first, so does the program.
func (c *Client) Exec(ctx context.Context, id string, request api.ExecRequest) (api.ExecResult, error) {
	return callOnce[api.ExecResult](ctx, c.transport, sandboxes+segment(id)+"/exec", request)
}

// Eval runs Python in the warm interpreter.
func (c *Client) Eval(ctx context.Context, id string, request api.EvalRequest) (api.EvalResult, error) {
	return callOnce[api.EvalResult](ctx, c.transport, sandboxes+segment(id)+"/eval", request)
}

// Ping asks the guest whether it is there.
func (c *Client) Ping(ctx context.Context, id string) (api.Pong, error) {
	return call[api.Pong](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/ping", nil)
}

// Renew renews the sandboxes' leases, and returns the ids of those that are gone.
func (c *Client) Renew(ctx context.Context, ids ...string) (missing []string, err error) {
	result, err := call[api.RenewResult](ctx, c.transport, http.MethodPost, "/v1/sandboxes/renew", api.RenewRequest{IDs: append([]string{}, ids...)})
	return result.Missing, err
}

// Branch saves a sandbox as a snapshot. The sandbox runs on.
func (c *Client) Branch(ctx context.Context, id string, request api.BranchRequest) (api.Snapshot, error) {
	return call[api.Snapshot](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/branch", request)
}

// Fork starts children of a sandbox as it is now: all or none.
func (c *Client) Fork(ctx context.Context, id string, options api.ChildOptions) ([]api.Sandbox, error) {
	return c.ForkAt(ctx, id, 0, options)
}

// ForkAt is Fork from the checkpoint before a step of the sandbox's history. Step 0 is the present.
func (c *Client) ForkAt(ctx context.Context, id string, step int, options api.ChildOptions) ([]api.Sandbox, error) {
	return startChildren(ctx, c, sandboxes+segment(id)+"/fork", api.ForkRequest{ChildOptions: options, At: step})
}

// Rollback gives a sandbox a snapshot's memory and disk. Its id stays.
func (c *Client) Rollback(ctx context.Context, id, tag string) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/rollback", api.RollbackRequest{Tag: tag})
}

// Adopt gives a sandbox the memory and disk of another, and kills that. Its id stays.
func (c *Client) Adopt(ctx context.Context, id, from string) (api.Sandbox, error) {
	return callOnce[api.Sandbox](ctx, c.transport, sandboxes+segment(id)+"/adopt", api.AdoptRequest{From: from})
}

// History lists what a sandbox has run, the oldest first.
func (c *Client) History(ctx context.Context, id string) ([]api.HistoryEntry, error) {
	return call[[]api.HistoryEntry](ctx, c.transport, http.MethodGet, sandboxes+segment(id)+"/history", nil)
}

// Undo gives a sandbox the memory and disk that it had before a step.
func (c *Client) Undo(ctx context.Context, id string, request api.UndoRequest) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/undo", request)
}

// Restart boots a sandbox from its own disk, also after it has failed.
func (c *Client) Restart(ctx context.Context, id string) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/restart", nil)
}

// Pause puts a sandbox on disk and ends its process.
func (c *Client) Pause(ctx context.Context, id string) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/pause", nil)
}

// Resume wakes a paused sandbox, as any call to its guest does.
func (c *Client) Resume(ctx context.Context, id string) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/resume", nil)
}

// Update changes a sandbox's settings.
func (c *Client) Update(ctx context.Context, id string, patch api.SandboxPatch) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, c.transport, http.MethodPatch, sandboxes+segment(id), patch)
}

// ResumeWith is Resume with a wait for capacity other than the sandbox's own.
func (c *Client) ResumeWith(ctx context.Context, id string, request api.ResumeRequest) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/resume", request)
}

// Diff lists what a sandbox has changed on its disk.
func (c *Client) Diff(ctx context.Context, id string, options api.DiffOptions) ([]api.Change, error) {
	query := url.Values{"path": {options.Path}, "against": {options.Against}, "exclude": options.Exclude}
	return call[[]api.Change](ctx, c.transport, http.MethodGet, sandboxes+segment(id)+"/diff?"+query.Encode(), nil)
}

// Merge takes another sandbox's changes to a directory: all, or none and an *api.Error with Conflicts.
func (c *Client) Merge(ctx context.Context, id string, request api.MergeRequest) (api.MergeResult, error) {
	return call[api.MergeResult](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/merge", request)
}

// Outbox lists the actions that a sandbox has released, and then those that it has queued.
func (c *Client) Outbox(ctx context.Context, id string) ([]api.OutboxItem, error) {
	return call[[]api.OutboxItem](ctx, c.transport, http.MethodGet, sandboxes+segment(id)+"/outbox", nil)
}

// ReleaseOutbox carries out queued actions, under the sandbox's network policy.
func (c *Client) ReleaseOutbox(ctx context.Context, id string, request api.ReleaseRequest) ([]api.OutboxItem, error) {
	return call[[]api.OutboxItem](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/outbox/release", request)
}

// Denials lists what a sandbox's network policy has refused lately, oldest first.
func (c *Client) Denials(ctx context.Context, id string) ([]api.Denial, error) {
	return call[[]api.Denial](ctx, c.transport, http.MethodGet, sandboxes+segment(id)+"/network/denials", nil)
}
