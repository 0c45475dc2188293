package e2b

import (
	"net/http"
	"slices"

	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant/audit"
)

type snapshotRequest struct {
	memoryRequest
	Name string `json:"name"`
}

type snapshotInfo struct {
	SnapshotID string   `json:"snapshotID"`
	Names      []string `json:"names"`
}

func infoOf(summary snapshot.Summary) snapshotInfo {
	return snapshotInfo{summary.Tag, []string{summary.Tag}}
}

func (p *controlPlane) snapshotRoutes() {
	onSandbox(p, "POST /sandboxes/{id}/snapshots", func(r *http.Request, record sandbox.Record, in snapshotRequest) (reply, error) {
		if isOff(in.Memory) {
			return reply{}, unsupported("a snapshot without memory")
		}
		summary, err := p.Engine.Sandboxes.Branch(r.Context(), record.ID, sandbox.BranchRequest{Tag: tagOf(in.Name), Replace: true})
		if err == nil {
			audit.Of(r.Context()).Created = []string{summary.Tag}
		}
		return reply{http.StatusCreated, infoOf(summary)}, err
	})
	route(p.control, "GET /snapshots", func(w http.ResponseWriter, r *http.Request, _ none) (reply, error) {
		query := r.URL.Query()
		source, name := query.Get("sandboxID"), tagOf(query.Get("name"))
		branches := slices.DeleteFunc(p.Engine.Snapshots.List(r.Context(), nil), func(s snapshot.Summary) bool {
			return s.Manifest == nil || s.BranchedFrom == "" || s.Checkpoint || (source != "" && s.BranchedFrom != source) || (name != "" && s.Tag != name)
		})
		return page(w, query, branches, func(s snapshot.Summary) string { return place(s.CreatedAt, s.Tag) }, infoOf)
	})
	route(p.control, "DELETE /templates/{tag}", func(_ http.ResponseWriter, r *http.Request, _ none) (reply, error) {
		return noContent, p.Engine.Snapshots.Delete(r.Context(), tagOf(r.PathValue("tag")), snapshot.Keep)
	})
}
