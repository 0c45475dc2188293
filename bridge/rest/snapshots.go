package rest

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/engine/space"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
)

const snapshotPath = "/v1/snapshots/{tag}"

type snapshotInput struct {
	Tag string `path:"tag"`
}

type snapshotCall[Request any] struct {
	Tag  string `path:"tag"`
	Body Request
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

type deleteByLabelInput struct {
	LabelFilter
	DeleteFlags
}

type listSnapshotsInput struct {
	LabelFilter
	Sizes bool `query:"sizes" doc:"Also measure what each takes on this host's disk"`
}

func addSnapshotRoutes(m *mux, e *engine.Engine) {
	registerJSON(m, route{"list-snapshots", http.MethodGet, "/v1/snapshots", "List snapshots", 0},
		func(ctx context.Context, in *listSnapshotsInput) ([]api.Snapshot, error) {
			labels, err := label.Parse(in.Label)
			if err != nil {
				return nil, err
			}
			var sizes map[string]space.Size
			if in.Sizes {
				sizes, err = e.Space.SnapshotSizes(ctx)
			}
			return encodeAll(e.Snapshots.List(ctx, labels), func(summary snapshot.Summary) api.Snapshot {
				encoded := encodeSnapshot(summary)
				if size, isHere := sizes[summary.Key()]; isHere && summary.Manifest != nil {
					encoded.Size = new(api.Size(size))
				}
				return encoded
			}), err
		})
	registerJSON(m, route{"delete-snapshots", http.MethodDelete, "/v1/snapshots", "Delete snapshots by label, and list their tags", 0},
		func(ctx context.Context, in *deleteByLabelInput) ([]string, error) {
			descendants, flagsErr := in.decode()
			labels, labelsErr := label.Parse(in.Label)
			if err := errors.Join(flagsErr, labelsErr); err != nil {
				return nil, err
			}
			return e.Snapshots.DeleteMatching(ctx, labels, descendants)
		})
	registerJSON(m, route{"snapshot-info", http.MethodGet, snapshotPath + "/info", "A snapshot's sizes and chain", 0}, answering[snapshotInput](e.Snapshots.Detail, encodeDetail))
	registerJSON(m, route{"compact", http.MethodPost, snapshotPath + "/compact", "Copy a snapshot to one that has no chain", 0},
		func(ctx context.Context, in *snapshotCall[api.CompactRequest]) (api.Snapshot, error) {
			summary, err := e.Snapshots.Compact(ctx, in.Tag, in.Body.To)
			return encodeSnapshot(summary), err
		})
	register(m, route{"delete-snapshot", http.MethodDelete, snapshotPath, "Delete a snapshot, or stop its build; its children run on", 0},
		func(ctx context.Context, in *deleteInput) (*none, error) {
			descendants, err := in.decode()
			if err != nil {
				return nil, err
			}
			return nil, e.DeleteSnapshot(ctx, in.Tag, descendants)
		})
}

func encodeDetail(detail snapshot.Detail) api.SnapshotDetail {
	info := api.SnapshotDetail{
		Tag: detail.Tag, Dir: detail.Dir, CreatedAtUnix: detail.CreatedAt.Unix(),
		MemoryLogicalBytes: detail.Manifest.Machine.MemoryMiB << 20, MemoryPhysicalBytes: detail.MemoryBytes, DiskPhysicalBytes: detail.DiskBytes,
		VMStateBytes: detail.StateBytes, ChainDepth: len(detail.Manifest.MemoryLayers()) - 1,
		Dependents: detail.Dependents, Ancestors: detail.Ancestors, ParentContentHash: detail.ParentHash,
	}
	_ = json.Unmarshal(detail.Manifest.ImageConfig, &info.ImageConfig) // a template's has none
	if len(detail.Ancestors) > 0 {
		info.ParentTag = detail.Ancestors[len(detail.Ancestors)-1]
	}
	return info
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
		if encoded.StoredBytes = &cost.StoredBytes; !cost.Full {
			encoded.DiffMS, encoded.DiffPhysicalBytes, encoded.DiffLogicalBytes = encoded.PauseMS, &cost.StoredBytes, new(encoded.MemoryMiB<<20)
		}
	}
	return encoded
}
