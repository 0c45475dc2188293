package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant/audit"
)

func (s *server) branchingRoutes() {
	sandboxes := s.Engine.Sandboxes
	register(s, route{"branch", http.MethodPost, sandboxPath + "/branch", "Save a sandbox as a snapshot; it runs on", http.StatusCreated}, s.branch)
	s.alsoAnswers(sandboxPath+"/branch", http.StatusCreated, http.StatusAccepted)
	registerJSON(s, route{"fork", http.MethodPost, sandboxPath + "/fork", "Start children of a sandbox as it is now, or was before a step", http.StatusCreated}, s.fork)
	registerJSON(s, route{"rollback", http.MethodPost, sandboxPath + "/rollback", "Give a sandbox a snapshot's memory and disk", 0},
		func(ctx context.Context, in *sandboxCall[api.RollbackRequest]) (api.Sandbox, error) {
			return encoded(sandboxes.Rollback(ctx, in.ID, in.Body.Tag))
		})
	registerJSON(s, route{"adopt", http.MethodPost, sandboxPath + "/adopt", "Give a sandbox another's memory and disk, and kill that", 0},
		func(ctx context.Context, in *sandboxCall[api.AdoptRequest]) (api.Sandbox, error) {
			return encoded(s.Engine.Changes.Adopt(ctx, in.ID, in.Body.From))
		})
	verb := func(name, summary string, act func(context.Context, string) (sandbox.Status, error)) {
		registerJSON(s, route{name, http.MethodPost, sandboxPath + "/" + name, summary, 0},
			func(ctx context.Context, in *sandboxInput) (api.Sandbox, error) { return encoded(act(ctx, in.ID)) })
	}
	verb("pause", "Put a sandbox on disk and end its process", sandboxes.Pause)
	registerJSON(s, route{"resume", http.MethodPost, sandboxPath + "/resume", "Wake a paused sandbox", 0},
		func(ctx context.Context, in *sandboxCall[*api.ResumeRequest]) (api.Sandbox, error) {
			return encoded(sandboxes.Resume(ctx, in.ID, sandbox.ResumeOptions{Wait: optionalDuration(valueOr(in.Body, api.ResumeRequest{}).WaitSecs)}))
		})
	verb("restart", "Boot a sandbox from its own disk", sandboxes.Restart)
}

func (s *server) fork(ctx context.Context, in *sandboxCall[*api.ForkRequest]) ([]api.Sandbox, error) {
	request := valueOr(in.Body, api.ForkRequest{})
	children, err := s.Engine.Sandboxes.Fork(ctx, in.ID, s.Engine.History.ForkAt(request.At, decodeSpec(request.ChildOptions)))
	return encodeChildren(ctx, children), err
}

type branchReply struct {
	Status int
	Body   api.Snapshot
}

func (s *server) branch(ctx context.Context, in *sandboxCall[*api.BranchRequest]) (*branchReply, error) {
	request := valueOr(in.Body, api.BranchRequest{})
	if (request.Mode != "" && (request.Diff || request.Live)) || (request.Diff && request.Live) {
		return nil, errdefs.Invalid.Errorf("give only one of mode, diff and live")
	}
	full := request.Mode == api.ModeFull
	if full && request.ParentTag != "" {
		return nil, errdefs.Invalid.Errorf("parent_tag cannot go with the mode full, whose snapshot has no parent")
	}
	summary, err := s.Engine.Sandboxes.Branch(ctx, in.ID, sandbox.BranchRequest{
		Tag: request.Tag, Labels: request.Labels, TTL: duration(request.TTLSecs),
		Full: full, Background: !valueOr(request.Wait, true), ParentTag: request.ParentTag,
	})
	if err == nil {
		audit.Of(ctx).Created = []string{summary.Tag}
	}
	reply := &branchReply{Status: http.StatusCreated, Body: encodeSnapshot(summary)}
	if summary.Manifest == nil {
		reply.Status = http.StatusAccepted
	}
	s.latency.observePause(reply.Body.PauseMicros)
	return reply, err
}
