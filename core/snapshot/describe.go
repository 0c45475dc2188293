package snapshot

import (
	"cmp"
	"context"
	"os"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/tenant"
)

// Summary is a snapshot as users see it.
type Summary struct {
	Naming
	CreatedAt time.Time
	// Manifest is nil while the snapshot is being written, and if that ended in Failure.
	Manifest *Manifest
	Failure  error
	Dir      string
	// Unusable says why it cannot be restored on this host.
	Unusable error
	// Stale means that it has yet to be remade for this host.
	Stale bool
	// Warning is what its users should know otherwise.
	Warning string
}

// Summarize describes a snapshot that was committed.
func (c *Catalog) Summarize(manifest *Manifest) Summary {
	summary := Summary{Naming: manifest.Naming, CreatedAt: manifest.CreatedAt, Manifest: manifest, Dir: c.directory(manifest.ID), Stale: c.IsStale(manifest)}
	if summary.Unusable = manifest.checkRestorable(c.Platform()); manifest.Remakeable {
		summary.Unusable = manifest.checkBootable()
	}
	if !manifest.DiskSynced {
		summary.Warning = DiskBehind
	}
	return summary.SeenBy(manifest.Owner)
}

// SeenBy keeps the host's paths from a tenant.
func (s Summary) SeenBy(caller string) Summary {
	if caller != tenant.Admin {
		s.Dir = ""
	}
	return s
}

// List returns the caller's and the shared snapshots that have all the labels, by tag, with those that are not ready last.
func (c *Catalog) List(ctx context.Context, labels map[string]string) []Summary {
	c.refresh(ctx, "")
	c.mu.Lock()
	defer c.mu.Unlock()
	var ready, pending []Summary
	caller := tenant.Caller(ctx)
	for _, found := range c.index.byTag {
		if c.index.visible(caller, found.manifest.Tag) == found {
			ready = append(ready, c.Summarize(found.manifest).SeenBy(caller))
		}
	}
	for _, summary := range c.index.pending {
		if summary.Owner == caller {
			pending = append(pending, summary)
		}
	}
	byTag := func(a, b Summary) int { return cmp.Compare(a.Tag, b.Tag) }
	slices.SortFunc(ready, byTag)
	slices.SortFunc(pending, byTag)
	return slices.DeleteFunc(append(ready, pending...), func(s Summary) bool { return !label.Match(s.Labels, labels) })
}

// Detail adds a snapshot's sizes and relatives to its summary.
type Detail struct {
	Summary
	// MemoryBytes and DiskBytes are how much of each its chain holds. The rest is zero.
	MemoryBytes, DiskBytes int64
	StateBytes             int64
	// Ancestors are those that have a tag, the root first. Dependents are those whose nearest such ancestor this is.
	Ancestors, Dependents []string
	// ParentHash is that of the memory in the nearest ancestor's top layer.
	ParentHash string
}

// Detail describes one snapshot.
func (c *Catalog) Detail(ctx context.Context, tag string) (Detail, error) {
	manifest, err := c.Acquire(ctx, tag)
	if err != nil {
		return Detail{}, err
	}
	defer c.Release(ctx, manifest.Ref())
	detail := Detail{Summary: c.Summarize(manifest).SeenBy(tenant.Caller(ctx))}
	state, err := os.Stat(c.statePath(manifest.ID))
	if err != nil {
		return Detail{}, err
	}
	chain, err := c.layers.openIndexes(ctx, manifest.Layers)
	if err != nil {
		return Detail{}, err
	}
	detail.StateBytes = state.Size()
	detail.MemoryBytes, detail.DiskBytes = layer.TotalOf(manifest.View(chain).Pieces(layer.Memory)), layer.TotalOf(chain.Pieces(layer.Disk))
	c.mu.Lock()
	detail.Ancestors, detail.Dependents = c.index.relatives(tenant.Caller(ctx), manifest)
	c.mu.Unlock()
	if len(detail.Ancestors) > 0 {
		detail.ParentHash = c.topHash(ctx, detail.Ancestors[len(detail.Ancestors)-1])
	}
	return detail, nil
}

// topHash is empty for a snapshot that has just been deleted.
func (c *Catalog) topHash(ctx context.Context, tag string) string {
	manifest, err := c.Acquire(ctx, tag)
	if err != nil {
		return ""
	}
	defer c.Release(ctx, manifest.Ref())
	top, err := c.layers.openPersisted(ctx, manifest.Layers[len(manifest.Layers)-1:])
	if err != nil {
		return ""
	}
	return top[0].Parts[layer.Memory].SHA256
}
