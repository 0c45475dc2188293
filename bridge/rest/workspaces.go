package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/sandbox/workspace"
	"github.com/forkd/forkd/core/vm/cgroup"
)

const workspacePath = "/v1/workspaces/{name}"

func addWorkspaceRoutes(m *mux, e *engine.Engine) {
	workspaces := e.Workspaces
	reply := func(w workspace.Workspace, err error) (api.Workspace, error) { return encodeWorkspace(w), err }
	registerJSON(m, route{"list-workspaces", http.MethodGet, "/v1/workspaces", "List workspaces", 0},
		func(ctx context.Context, _ *none) ([]api.Workspace, error) {
			return encodeAll(workspaces.List(ctx), encodeWorkspace), nil
		})
	registerJSON(m, route{"create-workspace", http.MethodPost, "/v1/workspaces", "Start a sandbox under a name", http.StatusCreated},
		func(ctx context.Context, in *body[api.WorkspaceRequest]) (api.Workspace, error) {
			return reply(e.CreateWorkspace(ctx, in.Body.Name, in.Body.SnapshotTag, cgroup.Limits{MemoryMiB: valueOr(in.Body.MemoryLimitMiB, 0)}))
		})
	registerJSON(m, route{"get-workspace", http.MethodGet, workspacePath, "Describe a workspace", 0}, answering[nameInput](workspaces.Get, encodeWorkspace))
	registerJSON(m, route{"suspend-workspace", http.MethodPost, workspacePath + "/suspend", "Save its sandbox as a snapshot, and kill it", 0},
		func(ctx context.Context, in *namedCall[*api.SuspendRequest]) (api.Workspace, error) {
			return reply(workspaces.Suspend(ctx, in.Name))
		})
	registerJSON(m, route{"resume-workspace", http.MethodPost, workspacePath + "/resume", "Start a new sandbox from what was saved", 0}, answering[nameInput](workspaces.Resume, encodeWorkspace))
	register(m, route{"delete-workspace", http.MethodDelete, workspacePath, "Delete it, its sandbox and what was saved", 0}, doing[nameInput](workspaces.Delete))
}

func encodeWorkspace(w workspace.Workspace) api.Workspace {
	return api.Workspace{
		ID: w.ID, Name: w.Name, SourceSnapshotTag: w.SourceTag, Status: w.Status,
		CreatedAtUnix: w.CreatedAt.Unix(), LastActiveUnix: w.LastActive.Unix(), CurrentStateTag: w.StateTag, LiveSandboxID: w.Sandbox,
	}
}
