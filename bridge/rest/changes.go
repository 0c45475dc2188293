package rest

import (
	"cmp"
	"context"
	"net/http"
	"path"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox/changes"
)

type diffInput struct {
	ID string `path:"id"`
	api.DiffOptions
}

func addChangeRoutes(m *mux, service *changes.Service) {
	registerJSON(m, route{"diff", http.MethodGet, sandboxPath + "/diff", "List what a sandbox has changed on its disk", 0},
		func(ctx context.Context, in *diffInput) ([]api.Change, error) {
			found, err := service.Diff(ctx, in.ID, in.Against, changes.Scope{Path: in.Path, Exclude: in.Exclude})
			return encodeChanges(in.Path, found), err
		})
	registerJSON(m, route{"merge", http.MethodPost, sandboxPath + "/merge", "Take another sandbox's changes to a directory: all or none", 0},
		func(ctx context.Context, in *sandboxCall[api.MergeRequest]) (api.MergeResult, error) {
			merge, err := service.Merge(ctx, in.ID, in.Body.From, changes.Scope{Path: in.Body.Path, Exclude: in.Body.Exclude})
			if err != nil {
				return api.MergeResult{}, err
			} else if len(merge.Conflicts) == 0 {
				return api.MergeResult{Applied: encodeChanges(in.Body.Path, merge.Changes)}, nil
			}
			conflicts := encodeAll(merge.Conflicts, func(conflict changes.Conflict) api.Conflict {
				return api.Conflict{Path: inDir(in.Body.Path, conflict.Name), Reason: conflict.Reason}
			})
			failure := server.ToAPI(errdefs.Conflict.Errorf("nothing was merged, for conflicts in %d of the files, such as %s: %s", len(conflicts), conflicts[0].Path, conflicts[0].Reason))
			failure.Conflicts = &conflicts
			return api.MergeResult{}, failure
		})
	registerJSON(m, route{"adopt", http.MethodPost, sandboxPath + "/adopt", "Give a sandbox another's memory and disk, and kill that", 0},
		func(ctx context.Context, in *sandboxCall[api.AdoptRequest]) (api.Sandbox, error) {
			return encoded(service.Adopt(ctx, in.ID, in.Body.From))
		})
}

func inDir(dir, name string) string { return path.Join(cmp.Or(dir, "/"), name) }

func encodeChanges(dir string, found []changes.Change) []api.Change {
	return encodeAll(found, func(change changes.Change) api.Change {
		return api.Change{Path: inDir(dir, change.Name), Change: change.Kind, Patch: change.Patch, TooLarge: change.TooLarge}
	})
}
