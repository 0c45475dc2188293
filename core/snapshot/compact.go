package snapshot

import (
	"cmp"
	"context"
	"log/slog"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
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
func (d *Draft) addMerged(ctx context.Context, chain layer.Chain) (string, error) {
	if _, err := chain.Merge(d.LayerDir()); err != nil {
		return "", err
	}
	return d.AddLayer(ctx, d.LayerDir())
}

func (c *Catalog) isTooDeep(manifest *Manifest) bool {
	return c.CompactDepth > 0 && len(manifest.MemoryLayers())-1 > c.CompactDepth
}

// scheduleCompaction shortens, in the background, the chains that are deeper than CompactDepth.
// It needs mu. After a failure it waits for the next long chain.
func (c *Catalog) scheduleCompaction() {
	if c.compacting {
		return
	}
	c.compacting = true
	c.inBackground(func(ctx context.Context) {
		for deep := c.acquireTooDeep(false); deep != nil; {
			err := c.shorten(tenant.As(ctx, deep.Owner), deep.Layers, deep.ImageLayers+1)
			c.Release(ctx, deep.Ref())
			if err != nil && ctx.Err() == nil {
				slog.Warn("compacting a chain", "snapshot", deep.Name(), "error", err)
			}
			deep = c.acquireTooDeep(err != nil || ctx.Err() != nil)
		}
	})
}

// acquireTooDeep returns the shortest chain that is too long, since fixing that
// fixes its descendants too. When it returns nil, compaction has ended.
func (c *Catalog) acquireTooDeep(giveUp bool) (shortest *Manifest) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, found := range c.index.byID {
		if m := found.manifest; !giveUp && !found.deleting && c.isTooDeep(m) && (shortest == nil || len(m.Layers) < len(shortest.Layers)) {
			shortest = m
		}
	}
	if c.compacting = shortest != nil; c.compacting {
		c.index.retain(shortest.Ref())
	}
	return shortest
}

// shorten merges all of a chain but its base layers, which stay shared, in every snapshot that begins with that chain.
func (c *Catalog) shorten(ctx context.Context, long []string, base int) error {
	owner := tenant.Caller(ctx)
	d, err := c.NewDraft(ctx, Naming{}, Exempt)
	if err != nil {
		return err
	}
	defer d.Close(ctx, nil)
	chain, err := c.layers.open(ctx, long[base:])
	if err != nil {
		return err
	}
	merged, err := d.addMerged(ctx, chain)
	if err != nil {
		return err
	}
	if _, err := c.layers.client.PersistLayers(ctx, &storage.Chain{Layers: []string{merged}}); err != nil {
		return err
	}
	// A tenant's merged layer is not for others, though it may stand for the administrator's layers alone.
	applies := func(m *Manifest) bool {
		return (owner == tenant.Admin || owner == m.Owner) && len(m.Layers) >= len(long) && slices.Equal(m.Layers[:len(long)], long)
	}
	for _, candidate := range c.manifests(applies) {
		err = cmp.Or(err, c.rewrite(ctx, candidate.ID, func(m *Manifest) {
			if applies(m) {
				if m.ImageLayers >= len(long) { // it shares the chain for its disk
					m.ImageLayers -= len(long) - base - 1
				}
				m.Layers = slices.Concat(long[:base], []string{merged}, m.Layers[len(long):])
				m.OwnLayers = c.ledger.countOwn(m.Layers)
			}
		}))
	}
	return err
}
