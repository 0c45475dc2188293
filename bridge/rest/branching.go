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

type branchingHandlers struct {
	sandboxes sandbox.Service
	history   *history.Service
	latency   latency
}

func (h branchingHandlers) addRoutes(m *mux) {
	register(m, route{"branch", http.MethodPost, sandboxPath + "/branch", "Save a sandbox as a snapshot; it runs on", http.StatusCreated}, h.branch)
	m.alsoAnswers(sandboxPath+"/branch", http.StatusCreated, http.StatusAccepted)
	registerJSON(m, route{"fork", http.MethodPost, sandboxPath + "/fork", "Start children of a sandbox as it is now, or was before a step", http.StatusCreated}, h.fork)
	registerJSON(m, route{"rollback", http.MethodPost, sandboxPath + "/rollback", "Give a sandbox a snapshot's memory and disk", 0},
		func(ctx context.Context, in *sandboxCall[api.RollbackRequest]) (api.Sandbox, error) {
			return encoded(h.sandboxes.Rollback(ctx, in.ID, in.Body.Tag))
		})
	verb := func(name, summary string, act func(context.Context, string) (sandbox.Status, error)) {
		registerJSON(m, route{name, http.MethodPost, sandboxPath + "/" + name, summary, 0},
			func(ctx context.Context, in *sandboxInput) (api.Sandbox, error) { return encoded(act(ctx, in.ID)) })
	}
	verb("pause", "Put a sandbox on disk and end its process", h.sandboxes.Pause)
	registerJSON(m, route{"resume", http.MethodPost, sandboxPath + "/resume", "Wake a paused sandbox", 0},
		func(ctx context.Context, in *sandboxCall[*api.ResumeRequest]) (api.Sandbox, error) {
			return encoded(h.sandboxes.Resume(ctx, in.ID, sandbox.ResumeOptions{Wait: optionalDuration(valueOr(in.Body, api.ResumeRequest{}).WaitSecs)}))
		})
	verb("restart", "Boot a sandbox from its own disk", h.sandboxes.Restart)
}

func (h branchingHandlers) fork(ctx context.Context, in *sandboxCall[*api.ForkRequest]) ([]api.Sandbox, error) {
	request := valueOr(in.Body, api.ForkRequest{})
	children, err := h.sandboxes.Fork(ctx, in.ID, h.history.ForkAt(request.At, decodeSpec(request.ChildOptions)))
	return encodeChildren(ctx, children), err
}

func (h branchingHandlers) branch(ctx context.Context, in *sandboxCall[*api.BranchRequest]) (*withStatus[api.Snapshot], error) {
	request := valueOr(in.Body, api.BranchRequest{})
	if (request.Mode != "" && (request.Diff || request.Live)) || (request.Diff && request.Live) {
		return nil, errdefs.Invalid.Errorf("give only one of mode, diff and live")
	}
	full := request.Mode == api.ModeFull
	if full && request.ParentTag != "" {
		return nil, errdefs.Invalid.Errorf("parent_tag cannot go with the mode full, whose snapshot has no parent")
	}
	summary, err := h.sandboxes.Branch(ctx, in.ID, sandbox.BranchRequest{
		Tag: request.Tag, Labels: request.Labels, TTL: codec.Duration(request.TTLSecs),
		Full: full, Background: !valueOr(request.Wait, true), ParentTag: request.ParentTag,
	})
	if err == nil {
		audit.Of(ctx).Created = []string{summary.Tag}
	}
	reply := &withStatus[api.Snapshot]{Status: http.StatusCreated, Body: encodeSnapshot(summary)}
	if summary.Manifest == nil {
		reply.Status = http.StatusAccepted
	}
	h.latency.observePause(reply.Body.PauseMicros)
	return reply, err
}
