package client

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/forkd/forkd/bridge/api"
)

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

// Compact copies a snapshot to one that has no chain.
func (c *Client) Compact(ctx context.Context, tag, to string) (api.Snapshot, error) {
	return call[api.Snapshot](ctx, c.transport, http.MethodPost, snapshots+segment(tag)+"/compact", api.CompactRequest{To: to})
}

// DeleteSnapshots deletes those that have all the key=value labels, and returns their tags.
func (c *Client) DeleteSnapshots(ctx context.Context, options DeleteOptions, labels ...string) ([]string, error) {
	query := url.Values{"label": labels, "cascade": {fmt.Sprint(options.Cascade)}, "force": {fmt.Sprint(options.Force)}}
	return call[[]string](ctx, c.transport, http.MethodDelete, snapshots+"?"+query.Encode(), nil)
}

// Pack streams a snapshot as one file. Reading fails if the stream is cut short. Close it.
func (c *Client) Pack(ctx context.Context, tag string) (io.ReadCloser, error) {
	return c.transport.open(ctx, snapshots+segment(tag)+"/pack")
}

// UnpackOptions say what to call a pack's snapshot.
type UnpackOptions struct {
	// Tag defaults to the one in the pack.
	Tag string
	// Replace takes the tag from a snapshot that has it, once the pack has proved good.
	Replace bool
}

// Unpack adds a pack's snapshot.
func (c *Client) Unpack(ctx context.Context, pack io.Reader, options UnpackOptions) (snapshot api.Snapshot, err error) {
	query := url.Values{"tag": {options.Tag}, "replace": {fmt.Sprint(options.Replace)}}
	return exchange[api.Snapshot](ctx, c.transport, http.MethodPost, snapshots+"/unpack?"+query.Encode(), nil, pack)
}

// ResumeWith is Resume with a wait for capacity other than the sandbox's own.
func (c *Client) ResumeWith(ctx context.Context, id string, request api.ResumeRequest) (api.Sandbox, error) {
	return call[api.Sandbox](ctx, c.transport, http.MethodPost, sandboxes+segment(id)+"/resume", request)
}
