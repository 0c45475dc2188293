package snapshot

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/snapshot/objstore"
)

// Stored is a snapshot in a cluster's store.
type Stored struct {
	ID   string          `json:"id"`
	Root objstore.Object `json:"root"`
}

// Export puts the snapshot with an id into the cluster's store, where any node can Import it.
func (c *Catalog) Export(ctx context.Context, id string) (stored Stored, err error) {
	manifest, err := c.AcquireID(id)
	if err != nil {
		return stored, err
	}
	defer c.Release(ctx, manifest.Ref())
	c.mu.Lock()
	found := c.byID[id]
	stored = Stored{id, found.root}
	c.mu.Unlock()
	if stored.Root.Size == 0 {
		if stored.Root, err = c.send(ctx, manifest, c.Directory.StoreOf(id)); err == nil {
			c.mu.Lock()
			defer c.mu.Unlock()
			found.root = stored.Root
		}
	}
	return stored, err
}

// Import returns a held snapshot, which it fetches unless it is here.
func (c *Catalog) Import(ctx context.Context, stored Stored) (*Manifest, error) {
	unlock, err := c.importing.Lock(ctx, stored.ID)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if manifest, err := c.AcquireID(stored.ID); err == nil {
		return manifest, nil
	}
	t := c.Directory.StoreOf(stored.ID)
	link, err := c.link(t)
	if err != nil {
		return nil, err
	}
	t.Lazy = true
	from, err := openSource(ctx, t, link, stored.Root)
	if err != nil {
		return nil, err
	}
	d, err := c.newDraft(ctx, Naming{})
	if err != nil {
		return nil, err
	}
	defer d.close(ctx, nil)
	d.naming.Owner = from.manifest.Owner
	c.countCopy(d, 1)
	defer c.countCopy(d, -1)
	manifest := from.manifest.withoutLayers()
	manifest.ID, manifest.Naming, manifest.ImageLayers = stored.ID, Naming{Owner: manifest.Owner, BranchedFrom: manifest.BranchedFrom}, from.manifest.ImageLayers
	if manifest.Layers, err = d.fetch(ctx, from); err != nil {
		return nil, err
	}
	manifest.Brought = c.broughtOf(manifest.blobs())
	return d.install(&manifest, stored.Root)
}

func (c *Catalog) countCopy(d *draft, more int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	d.isCopy, c.copying = true, c.copying+more
}

// install is commit for a snapshot that has its id already, and perhaps a tag.
func (d *draft) install(manifest *Manifest, root objstore.Object) (*Manifest, error) {
	c, final := d.catalog, d.catalog.directory(manifest.ID)
	c.directories.Lock()
	defer c.directories.Unlock()
	if err := errors.Join(os.RemoveAll(d.layerDir()), os.RemoveAll(final), fsutil.Commit(d.path(""), final)); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	found := c.byID[manifest.ID]
	if found == nil {
		found = &entry{}
	} else {
		manifest.Naming = found.manifest.Naming
	}
	if err := fsutil.WriteJSON(filepath.Join(final, manifestFile), manifest); err != nil {
		return nil, errors.Join(err, os.RemoveAll(final))
	}
	c.byID[manifest.ID], found.manifest, found.absent, found.root, found.used = found, manifest, false, root, time.Now()
	c.useLayers(manifest.Layers)
	c.retain(manifest.Ref())
	return manifest, nil
}

func (c *Catalog) isHere(id string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byID[id] != nil && !c.byID[id].absent
}

// Cached returns the ids of the listed snapshots that are on this host, those that were used last first.
func (c *Catalog) Cached() (ids []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, found := range c.lastUsedFirst() {
		ids = append(ids, found.manifest.ID)
	}
	return ids
}

func (c *Catalog) lastUsedFirst() (cached []*entry) {
	for _, found := range c.byTag {
		if !found.absent && found.root.Size > 0 {
			cached = append(cached, found)
		}
	}
	slices.SortFunc(cached, func(a, b *entry) int { return b.used.Compare(a.used) })
	return cached
}

// mustStay needs the lock. A tenant's own copy is what its quota counts.
func (c *Catalog) mustStay(found *entry) bool {
	m := found.manifest
	return found.refs > 0 || m.Tag == "" || found.root.Size == 0 || m.OwnLayers > 0 || (m.PoolSize != nil && *m.PoolSize > 0)
}

// Evict drops the copies that were used longest ago, until those that nothing uses are within the cache's limit.
func (c *Catalog) Evict(ctx context.Context) {
	counted := map[string]bool{}
	var copies []*Manifest
	c.mu.Lock()
	for _, found := range c.byID {
		for _, id := range found.manifest.Layers {
			counted[id] = counted[id] || c.mustStay(found)
		}
	}
	for _, found := range c.lastUsedFirst() {
		if !c.mustStay(found) {
			copies = append(copies, found.manifest)
		}
	}
	c.mu.Unlock()
	room := c.Cache.Limit
	for _, m := range copies {
		own := slices.DeleteFunc(slices.Clone(m.Layers), func(id string) bool { return counted[id] })
		paths, _ := c.locate(ctx, own) // it may be gone
		for _, blob := range m.Brought {
			if !counted[string(blob)] {
				own, paths = append(own, string(blob)), append(paths, c.Images.Path(blob))
			}
		}
		size := fsutil.Allocated(c.statePath(m.ID))
		for _, path := range paths {
			size += fsutil.Allocated(path)
		}
		if size > room {
			c.evict(ctx, m)
			continue
		}
		room -= size
		for _, id := range own {
			counted[id] = true
		}
	}
}

func (c *Catalog) evict(ctx context.Context, m *Manifest) {
	var unused garbage
	defer func() { c.discard(ctx, unused) }()
	c.mu.Lock()
	defer c.mu.Unlock()
	if found := c.byID[m.ID]; found != nil && found.manifest == m && !c.mustStay(found) {
		found.manifest, found.absent = new(m.withoutLayers()), true
		c.dropData(m, &unused)
	}
}
