package client

import (
	"context"
	"fmt"
	"net/http"
	"net/url"

	"github.com/forkd/forkd/bridge/api"
)

const snapshots, sandboxes = "/v1/snapshots", "/v1/sandboxes"

// Health needs no token.
func (c *Client) Health(ctx context.Context) (api.Health, error) {
	return call[api.Health](ctx, c.transport, http.MethodGet, "/healthz", nil)
}

// Version returns the daemon's version.
func (c *Client) Version(ctx context.Context) (api.Version, error) {
	return call[api.Version](ctx, c.transport, http.MethodGet, "/version", nil)
}

// DashboardURL returns a link that signs a browser in with the client's token, once.
func (c *Client) DashboardURL(ctx context.Context) (string, error) {
	link, err := call[api.DashboardLink](ctx, c.transport, http.MethodPost, "/v1/dashboard/links", nil)
	return c.transport.url + link.Path, err
}

// StopDaemon asks the daemon to stop, and does not wait for that.
func (c *Client) StopDaemon(ctx context.Context) error {
	return c.transport.do(ctx, http.MethodPost, "/v1/daemon/stop")
}

// Snapshots lists the snapshots that have all the key=value labels.
func (c *Client) Snapshots(ctx context.Context, labels ...string) ([]api.Snapshot, error) {
	return call[[]api.Snapshot](ctx, c.transport, http.MethodGet, snapshots+"?"+url.Values{"label": labels}.Encode(), nil)
}

// CreateSnapshot boots a parent and saves it.
func (c *Client) CreateSnapshot(ctx context.Context, request api.SnapshotRequest) (api.Snapshot, error) {
	return call[api.Snapshot](ctx, c.transport, http.MethodPost, snapshots, request)
}

// SnapshotInfo describes a snapshot.
func (c *Client) SnapshotInfo(ctx context.Context, tag string) (api.SnapshotDetail, error) {
	return call[api.SnapshotDetail](ctx, c.transport, http.MethodGet, snapshots+segment(tag)+"/info", nil)
}

// DeleteOptions say what becomes of a snapshot's descendants. With neither, having any is a conflict.
type DeleteOptions struct{ Cascade, Force bool }

// DeleteSnapshot deletes a snapshot. Its children run on.
func (c *Client) DeleteSnapshot(ctx context.Context, tag string, options DeleteOptions) error {
	return c.transport.do(ctx, http.MethodDelete, fmt.Sprintf("%s%s?cascade=%t&force=%t", snapshots, segment(tag), options.Cascade, options.Force))
}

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
	return c.transport.do(ctx, http.MethodDelete, sandboxes+segment(id))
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
