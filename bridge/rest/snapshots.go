package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
)

func (s *server) snapshotRoutes() {
	registerJSON(s, route{"list-snapshots", http.MethodGet, "/v1/snapshots", "List snapshots", 0}, s.listSnapshots)
	registerJSON(s, route{"create-snapshot", http.MethodPost, "/v1/snapshots", "Boot a parent and save it", http.StatusCreated}, s.createSnapshot)
	registerJSON(s, route{"snapshot-info", http.MethodGet, "/v1/snapshots/{tag}/info", "A snapshot's sizes and chain", 0}, s.snapshotInfo)
	register(s, route{"delete-snapshot", http.MethodDelete, "/v1/snapshots/{tag}", "Delete a snapshot; its children run on", 0}, s.deleteSnapshot)
}

func (s *server) listSnapshots(context.Context, *none) ([]api.Snapshot, error) {
	return encodeAll(s.Engine.Snapshots.List(), encodeSnapshot), nil
}

// createSnapshot carries on if the client goes away: a build can be long.
func (s *server) createSnapshot(_ context.Context, in *body[api.SnapshotRequest]) (api.Snapshot, error) {
	request := in.Body
	summary, err := s.Engine.Builder.Build(s.Lifetime, snapshot.Recipe{
		Tag: request.Tag, Kernel: request.Kernel, RootFS: request.RootFS,
		VCPUs: valueOr(request.VCPUs, 0), MemoryMiB: valueOr(request.MemoryMiB, 0), DiskMiB: valueOr(request.DiskMiB, 0),
		Env: request.Env, Run: request.Run, Warm: request.Warm,
	})
	return encodeSnapshot(summary), err
}

type snapshotInput struct {
	Tag string `path:"tag"`
}

func (s *server) snapshotInfo(ctx context.Context, in *snapshotInput) (api.SnapshotDetail, error) {
	detail, err := s.Engine.Snapshots.Detail(ctx, in.Tag)
	if err != nil {
		return api.SnapshotDetail{}, err
	}
	return api.SnapshotDetail{
		Tag: detail.Tag, Dir: detail.Dir, CreatedAtUnix: detail.CreatedAt.Unix(),
		MemoryLogicalBytes: detail.Manifest.Machine.MemoryMiB << 20, MemoryPhysicalBytes: detail.MemoryBytes,
		VMStateBytes: detail.StateBytes, ChainDepth: len(detail.Manifest.Layers) - 1,
		Dependents: []string{}, Ancestors: []string{},
	}, nil
}

type deleteSnapshotInput struct {
	Tag     string `path:"tag"`
	Cascade bool   `query:"cascade" doc:"Delete its descendants too"`
	Force   bool   `query:"force" doc:"Delete the tag though it has descendants"`
}

func (s *server) deleteSnapshot(ctx context.Context, in *deleteSnapshotInput) (*none, error) {
	if in.Cascade && in.Force {
		return nil, errdefs.Invalid.Errorf("cascade and force exclude each other")
	}
	return nil, s.Engine.Snapshots.Delete(ctx, in.Tag)
}

func encodeSnapshot(summary snapshot.Summary) api.Snapshot {
	encoded := api.Snapshot{Tag: summary.Tag, Dir: summary.Dir, CreatedAtUnix: summary.CreatedAt.Unix(), Status: api.StatusWriting}
	if manifest := summary.Manifest; manifest != nil {
		encoded.Status, encoded.Bootable, encoded.Hypervisor = api.StatusReady, summary.Unusable == nil, manifest.Hypervisor.Name
		encoded.VCPUs, encoded.MemoryMiB, encoded.DiskMiB = manifest.Machine.VCPUs, manifest.Machine.MemoryMiB, manifest.Machine.DiskMiB
	}
	if summary.Unusable != nil {
		encoded.Warning = summary.Unusable.Error()
	}
	return encoded
}
