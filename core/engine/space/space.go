// Package space says what takes the space in a data directory, and frees what nothing needs.
package space

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/build"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/volume"
)

// checkInterval is how often the file system is asked whether it is nearly full.
const checkInterval = 5 * time.Minute

// Parts are what keeps files in the data directory.
type Parts struct {
	DataDir   string
	Snapshots *snapshot.Catalog
	Builds    *build.Service
	Volumes   *volume.Manager
	Sandboxes *sandbox.Manager
	History   *history.Service
}

// Service measures and prunes one data directory.
type Service struct {
	parts    Parts
	stop     context.CancelFunc
	watching sync.WaitGroup
}

// Start also prunes whenever the disk is nearly full. isLow may be nil, and the file system then says so.
func Start(parts Parts, isLow func() bool) *Service {
	if isLow == nil {
		isLow = func() bool { return fsutil.IsNearlyFull(parts.DataDir) }
	}
	s := &Service{parts: parts}
	var ctx context.Context
	ctx, s.stop = context.WithCancel(tenant.As(context.Background(), tenant.Admin))
	s.watching.Go(func() {
		for ctxutil.Sleep(ctx, checkInterval) == nil {
			if !isLow() {
				continue
			} else if pruned, err := s.Prune(ctx, false); err != nil && ctx.Err() == nil {
				slog.Warn("pruning, since the disk is nearly full", "error", err)
			} else if len(pruned.Items) > 0 {
				slog.Info("pruned, since the disk is nearly full", "bytes", pruned.Bytes)
			}
		}
	})
	return s
}

// Close waits for a prune that it has begun by itself.
func (s *Service) Close() {
	s.stop()
	s.watching.Wait()
}

// Usage is all of a data directory.
type Usage struct {
	// Items are sorted by what they take alone, the largest first.
	Items                                []Item
	TotalBytes, FreeableBytes, FreeBytes int64
}

// Usage reads the size of every file.
func (s *Service) Usage(ctx context.Context) (Usage, error) {
	holders, err := s.survey(ctx)
	if err != nil {
		return Usage{}, err
	}
	for record, directory := range s.parts.Volumes.Directories() {
		holders = append(holders, holder{Item: Item{Kind: Volume, Name: record.Name, Tenant: record.Tenant}, ownBytes: fsutil.Usage(directory)})
	}
	items, accounted := measure(holders)
	usage := Usage{TotalBytes: max(accounted, fsutil.Usage(s.parts.DataDir))}
	usage.Items = append(items, Item{Kind: Other, Name: "logs, records and work under way", Size: Size{OwnBytes: usage.TotalBytes - accounted}})
	slices.SortStableFunc(usage.Items, func(a, b Item) int { return cmp.Or(cmp.Compare(b.OwnBytes, a.OwnBytes), cmp.Compare(a.Name, b.Name)) })
	usage.FreeableBytes = freeable(items).Bytes
	usage.FreeBytes, err = fsutil.FreeSpace(s.parts.DataDir)
	return usage, err
}

// SnapshotSizes is by each snapshot's Key.
func (s *Service) SnapshotSizes(ctx context.Context) (map[string]Size, error) {
	holders, err := s.survey(ctx)
	items, _ := measure(holders)
	sizes := map[string]Size{}
	for _, item := range items {
		if item.Kind == Snapshot {
			sizes[tenant.Key(item.Tenant, item.Name)] = item.Size
		}
	}
	return sizes, err
}

// Pruned is what a prune has freed, or would.
type Pruned struct {
	Items []Item
	Bytes int64
	// IsBuilding means that images, steps and uploads were left alone, since a build was running.
	IsBuilding bool
}

func freeable(items []Item) (all Pruned) {
	for _, item := range items {
		if item.Freeable && item.OwnBytes > 0 {
			all.Items, all.Bytes = append(all.Items, item), all.Bytes+item.OwnBytes
		}
	}
	return all
}

// Prune removes no tagged snapshot, sandbox or volume.
func (s *Service) Prune(ctx context.Context, dryRun bool) (Pruned, error) {
	holders, err := s.survey(ctx)
	before, _ := measure(holders)
	if err != nil || dryRun {
		return freeable(before), err
	}
	s.parts.Snapshots.Cache.Clear()
	isBuilding, err := s.parts.Builds.Prune(ctx)
	if err != nil {
		return Pruned{}, err
	}
	holders, err = s.survey(ctx)
	after, _ := measure(holders)
	for _, left := range freeable(after).Items {
		before[slices.IndexFunc(before, func(item Item) bool { return item.Freeable && item.Name == left.Name })].OwnBytes -= left.OwnBytes
	}
	pruned := freeable(before)
	pruned.IsBuilding = isBuilding
	return pruned, err
}
