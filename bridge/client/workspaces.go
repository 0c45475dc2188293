package client

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
)

const workspaces = "/v1/workspaces"

// Workspaces lists the workspaces.
func (c workspaceCalls) Workspaces(ctx context.Context) ([]api.Workspace, error) {
	return call[[]api.Workspace](ctx, c.transport, http.MethodGet, workspaces, nil)
}

// Workspace describes a workspace.
func (c workspaceCalls) Workspace(ctx context.Context, name string) (api.Workspace, error) {
	return call[api.Workspace](ctx, c.transport, http.MethodGet, workspaces+segment(name), nil)
}

// CreateWorkspace starts a sandbox under a name.
func (c workspaceCalls) CreateWorkspace(ctx context.Context, request api.WorkspaceRequest) (api.Workspace, error) {
	return call[api.Workspace](ctx, c.transport, http.MethodPost, workspaces, request)
}

// SuspendWorkspace saves its sandbox as a snapshot, and kills it.
func (c workspaceCalls) SuspendWorkspace(ctx context.Context, name string) (api.Workspace, error) {
	return call[api.Workspace](ctx, c.transport, http.MethodPost, workspaces+segment(name)+"/suspend", nil)
}

// ResumeWorkspace starts a new sandbox from what was saved.
func (c workspaceCalls) ResumeWorkspace(ctx context.Context, name string) (api.Workspace, error) {
	return call[api.Workspace](ctx, c.transport, http.MethodPost, workspaces+segment(name)+"/resume", nil)
}

// DeleteWorkspace also removes its sandbox and what was saved.
func (c workspaceCalls) DeleteWorkspace(ctx context.Context, name string) error {
	return c.transport.do(ctx, http.MethodDelete, workspaces+segment(name), nil)
}
