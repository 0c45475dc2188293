package space

import (
	"context"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
)

// Kind says what an Item is.
type Kind string

// The kinds.
const (
	Snapshot Kind = "snapshot"
	Sandbox  Kind = "sandbox"
	Volume   Kind = "volume"
	Cache    Kind = "cache"
	Other    Kind = "other"
)

// Size is what something takes on the disk.
type Size struct {
	// OwnBytes go when it goes. SharedBytes stay for something else.
	OwnBytes, SharedBytes int64
}

// Item is one thing that takes space.
type Item struct {
	Kind         Kind
	Name, Tenant string
	Size
	// Freeable means that a prune removes it.
	Freeable bool
}

// holder is an item before it is measured.
type holder struct {
	Item
	// paths may be other holders' too. ownBytes are not among them.
	paths    []string
	ownBytes int64
}

// measure also returns the bytes of all the items together.
func measure(holders []holder) (items []Item, total int64) {
	users, sizes := map[string]int{}, map[string]int64{}
	for _, h := range holders {
		for _, path := range h.paths {
			if users[path]++; users[path] == 1 {
				sizes[path] = fsutil.Allocated(path)
				total += sizes[path]
			}
		}
	}
	for _, h := range holders {
		h.OwnBytes, total = h.ownBytes, total+h.ownBytes
		for _, path := range h.paths {
			if users[path] == 1 {
				h.OwnBytes += sizes[path]
			} else {
				h.SharedBytes += sizes[path]
			}
		}
		items = append(items, h.Item)
	}
	return items, total
}

// survey finds all holders but the volumes. A sandbox's checkpoints count as part of it.
func (s *Service) survey(ctx context.Context) ([]holder, error) {
	var records []sandbox.Record
	var instances []string
	steps, uploads := s.parts.Builds.Leftovers()
	refs, all := map[string][]snapshot.Ref{}, slices.Clone(steps)
	for _, each := range s.parts.Sandboxes.All() {
		record := each.Record()
		records, refs[record.ID], all = append(records, record), record.Refs(), append(all, record.Refs()...)
		if record.Instance != "" {
			instances = append(instances, record.Instance)
		}
	}
	found, err := s.parts.Snapshots.Survey(ctx, all)
	if err != nil {
		return nil, err
	}
	var holders []holder
	for _, m := range found.Tagged {
		if m.Checkpoint {
			refs[m.BranchedFrom] = append(refs[m.BranchedFrom], m.Ref())
		} else {
			holders = append(holders, holder{Item: Item{Kind: Snapshot, Name: m.Tag, Tenant: m.Owner}, paths: found.Paths(m.Ref())})
		}
	}
	disks := s.parts.Sandboxes.Launcher.MeasureDisks(ctx, instances...)
	for _, record := range records {
		paths := append(found.Paths(refs[record.ID]...), s.parts.History.Path(record.ID))
		holders = append(holders, holder{Item{Kind: Sandbox, Name: record.ID, Tenant: record.Tenant}, paths, disks[record.Instance]})
	}
	cache := func(name string, freeable bool, paths ...string) {
		holders = append(holders, holder{Item: Item{Kind: Cache, Name: name, Freeable: freeable}, paths: paths})
	}
	images := s.parts.Snapshots.Images
	cache("the kernel and the default image", false, pathsOf(images, images.Defaults())...)
	cache("steps of failed builds", true, found.Paths(steps...)...)
	cache("unused uploads", true, uploads...)
	cache("broken pulls and indexes of pushes", true, s.parts.Snapshots.Cache.Dir)
	stored, err := images.Stored()
	held := map[string]bool{}
	for _, h := range holders {
		for _, path := range h.paths {
			held[path] = true
		}
	}
	cache("unused images and downloads", true, slices.DeleteFunc(pathsOf(images, stored), func(path string) bool { return held[path] })...)
	return holders, err
}

func pathsOf(images *image.Store, blobs []image.Digest) (paths []string) {
	for _, blob := range blobs {
		if path := images.Path(blob); path != "" && !slices.Contains(paths, path) {
			paths = append(paths, path)
		}
	}
	return paths
}
