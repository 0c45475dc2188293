package snapshot

import (
	"cmp"
	"context"
	"log/slog"
	"path/filepath"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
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

// leastToSpare is the size from which on a layer is worth a place of its own in a chain.
const leastToSpare = 8 << 20

// runToMerge returns the longest run of layers between those that are spared: the largest few of which most still shows.
// So a large write is stored once, however many small layers follow it.
func runToMerge(chain layer.Chain, mostSpared int) (from, to int) {
	showing := map[string]int64{}
	for _, part := range layer.Parts {
		for _, piece := range chain.Pieces(part) {
			showing[filepath.Dir(piece.Path)] += piece.Length
		}
	}
	spared := slices.DeleteFunc(slices.Clone(chain), func(l *layer.Layer) bool {
		return showing[l.Dir] < max(leastToSpare, l.Bytes()/2)
	})
	slices.SortStableFunc(spared, func(a, b *layer.Layer) int { return cmp.Compare(showing[b.Dir], showing[a.Dir]) })
	spared = spared[:min(len(spared), mostSpared)]
	for start, i := 0, 0; i < len(chain); i++ {
		if slices.Contains(spared, chain[i]) {
			start = i + 1
		} else if i+1-start > to-from {
			from, to = start, i+1
		}
	}
	return from, to
}

// shorten merges some of a chain's layers above its base, in every snapshot that has them in the same place.
func (c *Catalog) shorten(ctx context.Context, long []string, base int) error {
	owner := tenant.Caller(ctx)
	d, err := c.NewDraft(ctx, Naming{}, Free)
	if err != nil {
		return err
	}
	defer d.Close(ctx, nil)
	chain, err := c.layers.open(ctx, long[base:])
	if err != nil {
		return err
	}
	from, to := runToMerge(chain, c.CompactDepth/4)
	chain, long, base = chain[from:to], long[:base+to], base+from
	if _, err := chain.Merge(d.LayerDir()); err != nil {
		return err
	}
	size := fsutil.Allocated(d.LayerDir())
	merged, err := d.AddLayer(ctx, d.LayerDir())
	if err != nil {
		return err
	}
	c.ledger.chargeMerged(owner, merged, size, long[base:])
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
