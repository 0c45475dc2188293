package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/internal/codec"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/tenant/audit"
)

func addBranchingRoutes(m *mux, sandboxes sandbox.Service, steps *history.Service) {
	register(m, route{"branch", http.MethodPost, sandboxPath + "/branch", "Save a sandbox as a snapshot; it runs on", http.StatusCreated},
		func(ctx context.Context, in *sandboxCall[*api.BranchRequest]) (*withStatus[api.Snapshot], error) {
			request, err := decodeBranch(valueOr(in.Body, api.BranchRequest{}))
			if err != nil {
				return nil, err
			}
			summary, err := sandboxes.Branch(ctx, in.ID, request)
			if err == nil {
				audit.Of(ctx).Created = []string{summary.Tag}
			}
			reply := &withStatus[api.Snapshot]{Status: http.StatusCreated, Body: encodeSnapshot(summary)}
			if summary.Manifest == nil {
				reply.Status = http.StatusAccepted
			}
			if micros := reply.Body.PauseMicros; micros > 0 { // some branches stop nothing
				m.latency.pauses.Observe(float64(micros) / 1e6)
			}
			return reply, err
		})
	m.alsoAnswers(sandboxPath+"/branch", http.StatusCreated, http.StatusAccepted)
	registerJSON(m, route{"fork", http.MethodPost, sandboxPath + "/fork", "Start children of a sandbox as it is now, or was before a step", http.StatusCreated},
		func(ctx context.Context, in *sandboxCall[*api.ForkRequest]) ([]api.Sandbox, error) {
			request := valueOr(in.Body, api.ForkRequest{})
			children, err := sandboxes.Fork(ctx, in.ID, steps.ForkAt(request.At, decodeSpec(request.ChildOptions)))
			return encodeChildren(ctx, children), err
		})
	registerJSON(m, route{"rollback", http.MethodPost, sandboxPath + "/rollback", "Give a sandbox a snapshot's memory and disk", 0},
		func(ctx context.Context, in *sandboxCall[api.RollbackRequest]) (api.Sandbox, error) {
			return encoded(sandboxes.Rollback(ctx, in.ID, in.Body.Tag))
		})
	registerJSON(m, route{"pause", http.MethodPost, sandboxPath + "/pause", "Put a sandbox on disk and free its memory", 0}, answering[sandboxInput](sandboxes.Pause, encodeSandbox))
	registerJSON(m, route{"resume", http.MethodPost, sandboxPath + "/resume", "Wake a paused sandbox", 0},
		func(ctx context.Context, in *sandboxCall[*api.ResumeRequest]) (api.Sandbox, error) {
			return encoded(sandboxes.Resume(ctx, in.ID, sandbox.ResumeOptions{Wait: optionalDuration(valueOr(in.Body, api.ResumeRequest{}).WaitSecs)}))
		})
	registerJSON(m, route{"restart", http.MethodPost, sandboxPath + "/restart", "Boot a sandbox from its own disk", 0}, answering[sandboxInput](sandboxes.Restart, encodeSandbox))
}

func decodeBranch(given api.BranchRequest) (sandbox.BranchRequest, error) {
	full := given.Mode == api.ModeFull
	if (given.Mode != "" && (given.Diff || given.Live)) || (given.Diff && given.Live) {
		return sandbox.BranchRequest{}, errdefs.Invalid.Errorf("give only one of mode, diff and live")
	} else if full && given.ParentTag != "" {
		return sandbox.BranchRequest{}, errdefs.Invalid.Errorf("parent_tag cannot go with the mode full, whose snapshot has no parent")
	}
	return sandbox.BranchRequest{
		Tag: given.Tag, Labels: given.Labels, TTL: codec.Duration(given.TTLSecs),
		Full: full, Background: !valueOr(given.Wait, true), ParentTag: given.ParentTag,
	}, nil
}
