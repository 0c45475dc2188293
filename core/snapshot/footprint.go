package snapshot

import (
	"context"
	"maps"
	"slices"

	"github.com/forkd/forkd/core/image"
)

// Survey is the catalog at one moment, for working out what keeps which files.
type Survey struct {
	// Tagged are the snapshots on this host that have a tag.
	Tagged []*Manifest

	catalog   *Catalog
	manifests map[string]*Manifest
	// kept has, for each snapshot, the ids of those that stay as long as it does.
	kept   map[string][]string
	layers map[string]string
}

// Survey also covers the layers of other references. It keeps nothing from being deleted afterwards.
func (c *Catalog) Survey(ctx context.Context, others []Ref) (*Survey, error) {
	s := &Survey{catalog: c, manifests: map[string]*Manifest{}, kept: map[string][]string{}, layers: map[string]string{}}
	c.mu.Lock()
	for id, found := range c.index.byID {
		if m := found.manifest; !found.absent {
			s.manifests[id], s.kept[id] = m, append(m.steps(), c.index.remade.Get(id))
			for _, variant := range c.index.variants[id] {
				s.kept[id] = append(s.kept[id], variant.manifest.ID)
			}
			if m.Tag != "" {
				s.Tagged = append(s.Tagged, m)
			}
		}
	}
	for _, m := range s.manifests {
		for _, id := range m.Layers {
			s.layers[id] = ""
		}
	}
	for _, ref := range others {
		for _, id := range ref.Layers {
			if c.index.layerUsers[id] > 0 {
				s.layers[id] = ""
			}
		}
	}
	held := Ref{Layers: slices.Collect(maps.Keys(s.layers))}
	c.index.retain(held)
	c.mu.Unlock()
	defer c.Release(ctx, held)
	directories, err := c.layers.locate(ctx, held.Layers)
	for i, directory := range directories {
		s.layers[held.Layers[i]] = directory
	}
	return s, err
}

// Paths returns the files and directories that some references keep, each once.
func (s *Survey) Paths(refs ...Ref) []string {
	paths, seen := map[string]bool{}, map[string]bool{}
	for refs = slices.Clone(refs); len(refs) > 0; refs = refs[1:] {
		for _, id := range refs[0].Layers {
			paths[s.layers[id]] = true
		}
		m := s.manifests[refs[0].Snapshot]
		if m == nil || seen[m.ID] {
			continue
		}
		seen[m.ID], paths[s.catalog.directory(m.ID)], refs = true, true, append(refs, Ref{Layers: m.Layers})
		for _, blob := range m.blobs() {
			paths[s.catalog.Images.Path(blob)] = true
		}
		for _, id := range s.kept[m.ID] {
			refs = append(refs, Ref{Snapshot: id})
		}
	}
	delete(paths, "")
	return slices.Collect(maps.Keys(paths))
}

// PruneBlobs removes the kernels and images that no snapshot has, unless a draft may count on one. No build may be running.
func (c *Catalog) PruneBlobs(ctx context.Context) error {
	var keep []image.Digest
	c.mu.Lock()
	for _, found := range c.index.byID {
		keep = append(keep, found.manifest.blobs()...)
	}
	isBusy := slices.ContainsFunc(slices.Collect(maps.Values(c.index.drafts)), (*Draft).mayBringBlobs)
	c.ledger.removals.Add(1)
	defer c.ledger.removals.Done()
	if c.mu.Unlock(); isBusy {
		return nil
	}
	return c.Images.PruneStock(ctx, keep)
}
