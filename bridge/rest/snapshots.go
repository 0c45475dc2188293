package rest

import (
	"context"
	"errors"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
)

const snapshotPath = "/v1/snapshots/{tag}"

type snapshotInput struct {
	Tag string `path:"tag"`
}

func (s *server) snapshotRoutes() {
	registerJSON(s, route{"list-snapshots", http.MethodGet, "/v1/snapshots", "List snapshots", 0}, s.listSnapshots)
	registerJSON(s, route{"delete-snapshots", http.MethodDelete, "/v1/snapshots", "Delete snapshots by label, and list their tags", 0}, s.deleteSnapshots)
	registerJSON(s, route{"snapshot-info", http.MethodGet, snapshotPath + "/info", "A snapshot's sizes and chain", 0}, s.snapshotInfo)
	registerJSON(s, route{"compact", http.MethodPost, snapshotPath + "/compact", "Copy a snapshot to one that has no chain", 0}, s.compact)
	register(s, route{"delete-snapshot", http.MethodDelete, snapshotPath, "Delete a snapshot, or stop its build; its children run on", 0}, s.deleteSnapshot)
}

func (s *server) listSnapshots(ctx context.Context, in *labelFilter) ([]api.Snapshot, error) {
	labels, err := label.Parse(in.Label)
	if err != nil {
		return nil, err
	}
	return encodeAll(s.Engine.Snapshots.List(ctx, labels), encodeSnapshot), nil
}

func (s *server) snapshotInfo(ctx context.Context, in *snapshotInput) (api.SnapshotDetail, error) {
	detail, err := s.Engine.Snapshots.Detail(ctx, in.Tag)
	if err != nil {
		return api.SnapshotDetail{}, err
	}
	info := api.SnapshotDetail{
		Tag: detail.Tag, Dir: detail.Dir, CreatedAtUnix: detail.CreatedAt.Unix(),
		MemoryLogicalBytes: detail.Manifest.Machine.MemoryMiB << 20, MemoryPhysicalBytes: detail.MemoryBytes, DiskPhysicalBytes: detail.DiskBytes,
		VMStateBytes: detail.StateBytes, ChainDepth: len(detail.Manifest.MemoryLayers()) - 1,
		Dependents: detail.Dependents, Ancestors: detail.Ancestors, ParentContentHash: detail.ParentHash,
	}
	if len(detail.Ancestors) > 0 {
		info.ParentTag = detail.Ancestors[len(detail.Ancestors)-1]
	}
	return info, nil
}

type compactInput struct {
	Tag  string `path:"tag"`
	Body api.CompactRequest
}

func (s *server) compact(ctx context.Context, in *compactInput) (api.Snapshot, error) {
	summary, err := s.Engine.Snapshots.Compact(ctx, in.Tag, in.Body.To)
	return encodeSnapshot(summary), err
}

// DeleteFlags is exported only because huma reads no other embedded type.
type DeleteFlags struct {
	Cascade bool `query:"cascade" doc:"Delete descendants too"`
	Force   bool `query:"force" doc:"Delete the tag, and keep what descendants need"`
}

func (flags DeleteFlags) decode() (snapshot.Descendants, error) {
	switch {
	case flags.Cascade && flags.Force:
		return 0, errdefs.Invalid.Errorf("cascade and force exclude each other")
	case flags.Cascade:
		return snapshot.Cascade, nil
	case flags.Force:
		return snapshot.Keep, nil
	}
	return snapshot.Refuse, nil
}

type deleteInput struct {
	Tag string `path:"tag"`
	DeleteFlags
}

func (s *server) deleteSnapshot(ctx context.Context, in *deleteInput) (*none, error) {
	descendants, err := in.decode()
	if err != nil {
		return nil, err
	}
	wasBuilding := s.Engine.Builds.Abandon(ctx, in.Tag)
	if err = s.Engine.Snapshots.Delete(ctx, in.Tag, descendants); wasBuilding && errors.Is(err, errdefs.NotFound) {
		return nil, nil
	}
	return nil, err
}

type deleteByLabelInput struct {
	Label []string `query:"label,explode" doc:"key=value; all must match"`
	DeleteFlags
}

func (s *server) deleteSnapshots(ctx context.Context, in *deleteByLabelInput) ([]string, error) {
	descendants, flagsErr := in.decode()
	labels, labelsErr := label.Parse(in.Label)
	if err := errors.Join(flagsErr, labelsErr); err != nil {
		return nil, err
	}
	return s.Engine.Snapshots.DeleteMatching(ctx, labels, descendants)
}

func encodeSnapshot(summary snapshot.Summary) api.Snapshot {
	encoded := api.Snapshot{
		Tag: summary.Tag, Dir: summary.Dir, CreatedAtUnix: summary.CreatedAt.Unix(), Status: api.StatusWriting,
		Labels: summary.Labels, ExpiresAtUnix: unixSeconds(summary.ExpiresAt), BranchedFrom: summary.BranchedFrom, Shared: summary.IsShared(),
	}
	if summary.Failure != nil {
		encoded.Status, encoded.Warning = api.StatusFailed, summary.Failure.Error()
	}
	manifest := summary.Manifest
	if manifest == nil {
		return encoded
	}
	encoded.Status, encoded.Bootable, encoded.Hypervisor = api.StatusReady, summary.Unusable == nil, manifest.Hypervisor.Name
	encoded.VCPUs, encoded.MemoryMiB, encoded.DiskMiB = manifest.Machine.VCPUs, manifest.Machine.MemoryMiB, manifest.Machine.DiskMiB
	if encoded.Stale, encoded.Warning = summary.Stale, summary.Warning; summary.Unusable != nil {
		encoded.Warning = summary.Unusable.Error()
	}
	if cost := manifest.Cost; cost != nil {
		encoded.PauseMicros, encoded.PauseMS = cost.StoppedMicros, new((cost.StoppedMicros+500)/1000)
		if !cost.Full {
			encoded.DiffMS, encoded.DiffPhysicalBytes, encoded.DiffLogicalBytes = encoded.PauseMS, &cost.StoredBytes, new(encoded.MemoryMiB<<20)
		}
	}
	return encoded
}
