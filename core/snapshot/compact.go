package snapshot

import (
	"context"
	"log/slog"
	"path/filepath"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/tenant"
)

// Compact copies a snapshot to one that has a single layer and no ancestors.
func (c *Catalog) Compact(ctx context.Context, tag, to string) (Summary, error) {
	if tag == to {
		return Summary{}, errdefs.Invalid.Errorf("the compacted snapshot needs another tag than %s", tag)
	}
	source, err := c.Acquire(ctx, tag)
	if err != nil {
		return Summary{}, err
	}
	defer c.Release(ctx, source.Ref())
	return c.Name(ctx, source, Naming{Tag: to, BranchedFrom: "compact:" + tag}, true)
}

// addMerged adds one layer that stands for several.
func (d *draft) addMerged(ctx context.Context, layers []string) (string, error) {
	chain, err := d.catalog.openChain(ctx, layers)
	if err != nil {
		return "", err
	}
	if _, err := chain.Merge(d.layerDir()); err != nil {
		return "", err
	}
	return d.addLayer(ctx, d.layerDir())
}

func (c *Catalog) isTooDeep(manifest *Manifest) bool {
	return c.CompactDepth > 0 && len(manifest.MemoryLayers())-1 > c.CompactDepth
}

// scheduleCompaction needs the lock. After a failure it waits for the next long chain.
func (c *Catalog) scheduleCompaction() {
	if c.compacting {
		return
	}
	c.compacting = true
	c.inBackground(func(ctx context.Context) {
		for failed := false; ; {
			deep := c.takeTooDeep(failed || ctx.Err() != nil)
			if deep == nil {
				return
			}
			err := c.shorten(tenant.As(ctx, deep.Owner), deep.Layers, deep.ImageLayers+1)
			c.Release(ctx, deep.Ref())
			if failed = err != nil; failed && ctx.Err() == nil {
				slog.Warn("compacting a chain", "snapshot", deep.Name(), "error", err)
			}
		}
	})
}

// takeTooDeep returns the shortest chain that is too long, since mending that
// mends its descendants too. When it returns nil, compaction has ended.
func (c *Catalog) takeTooDeep(giveUp bool) (shortest *Manifest) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, found := range c.byID {
		if m := found.manifest; !giveUp && c.isTooDeep(m) && (shortest == nil || len(m.Layers) < len(shortest.Layers)) {
			shortest = m
		}
	}
	if c.compacting = shortest != nil; c.compacting {
		c.retain(shortest.Ref())
	}
	return shortest
}

// shorten merges all of a chain but its base layers, which stay shared, in every snapshot that begins with that chain.
func (c *Catalog) shorten(ctx context.Context, long []string, base int) error {
	d, err := c.newDraft(ctx, Naming{})
	if err != nil {
		return err
	}
	defer d.close(ctx, nil)
	d.exempt = true
	merged, err := d.addMerged(ctx, long[base:])
	if err != nil {
		return err
	}
	if _, err := c.storage().PersistLayers(ctx, &storage.Chain{Layers: []string{merged}}); err != nil {
		return err
	}
	for {
		if found, err := c.relayerOne(ctx, long, append(slices.Clip(long[:base]), merged)); err != nil || !found {
			return err
		}
	}
}

// relayerOne takes the lock for one manifest at a time, so that spawns are not held up.
func (c *Catalog) relayerOne(ctx context.Context, long, short []string) (found bool, err error) {
	var unused garbage
	defer func() { c.discard(ctx, unused) }()
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, candidate := range c.byID {
		old := candidate.manifest
		// A tenant's merged layer is not for others, though it may stand for the administrator's layers alone.
		if owner := tenant.Caller(ctx); owner != tenant.Admin && owner != old.Owner {
			continue
		}
		if len(old.Layers) < len(long) || !slices.Equal(old.Layers[:len(long)], long) {
			continue
		}
		shortened := *old
		shortened.Layers = slices.Concat(short, old.Layers[len(long):])
		shortened.OwnLayers = c.countOwn(shortened.Layers)
		err := fsutil.WriteJSON(filepath.Join(c.directory(id), manifestFile), &shortened)
		if fsutil.Changed(err) {
			candidate.manifest = &shortened
			c.useLayers(shortened.Layers)
		}
		if err == nil { // otherwise either chain may be on disk, and the next start-up sweeps the other
			c.dropLayers(old.Layers, &unused)
		}
		return true, err
	}
	return false, nil
}
