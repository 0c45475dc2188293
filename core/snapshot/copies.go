package snapshot

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/tenant"
)

// Copies is this host's part in a cluster's snapshots: it mirrors the directory, and caches what is in the store.
type Copies struct {
	catalog   *Catalog
	importing keyed.Locks
}

// Stored is a snapshot in a cluster's store.
type Stored struct {
	ID   string          `json:"id"`
	Root objstore.Object `json:"root"`
}

// Export puts the snapshot with an id into the cluster's store, where any node can Import it.
func (p *Copies) Export(ctx context.Context, id string) (stored Stored, err error) {
	c := p.catalog
	manifest, err := c.AcquireID(id)
	if err != nil {
		return stored, err
	}
	defer c.Release(ctx, manifest.Ref())
	c.mu.Lock()
	found := c.index.byID[id]
	stored = Stored{id, found.root}
	c.mu.Unlock()
	if stored.Root.Size == 0 || (!c.isListed(manifest.Naming) && p.wasCollected(ctx, id)) {
		if stored.Root, err = c.Transfers.send(ctx, manifest, c.Directory.StoreOf(id)); err == nil {
			c.mu.Lock()
			defer c.mu.Unlock()
			found.root = stored.Root
		}
	}
	return stored, err
}

// wasCollected can be true on a node that was lost for a while, since nobody could ask it what it holds.
func (p *Copies) wasCollected(ctx context.Context, id string) bool {
	link, err := p.catalog.Directory.StoreOf(id).open(p.catalog.Cache)
	if err == nil {
		_, err = link.Store.Resolve(ctx)
	}
	return errors.Is(err, errdefs.NotFound)
}

// Held returns all the snapshots that this host has or is making. The root is zero where it is not known.
func (p *Copies) Held() (held []Stored) {
	c := p.catalog
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, found := range c.index.byID {
		held = append(held, Stored{id, found.root})
	}
	for id := range c.index.drafts {
		held = append(held, Stored{ID: id})
	}
	return held
}

// Import returns an acquired snapshot, which it fetches unless it is here.
func (p *Copies) Import(ctx context.Context, stored Stored) (*Manifest, error) {
	c := p.catalog
	unlock, err := p.importing.Lock(ctx, stored.ID)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if manifest, err := c.AcquireID(stored.ID); err == nil {
		return manifest, nil
	}
	t := c.Directory.StoreOf(stored.ID)
	t.Lazy = true
	from, err := openSource(ctx, t, c.Cache, stored.Root)
	if err != nil {
		return nil, err
	}
	d, err := c.NewDraft(tenant.As(ctx, from.manifest.Owner), Naming{}, Free)
	if err != nil {
		return nil, err
	}
	defer d.Close(ctx, nil)
	manifest := from.manifest.withoutLayers()
	manifest.ID, manifest.Naming, manifest.ImageLayers = stored.ID, Naming{Owner: manifest.Owner, BranchedFrom: manifest.BranchedFrom}, from.manifest.ImageLayers
	if manifest.Layers, err = d.fetch(ctx, from); err != nil {
		return nil, err
	}
	manifest.Brought = c.ledger.broughtOf(manifest.blobs())
	return d.install(&manifest, stored.Root)
}

// install is Commit for a snapshot that has its id already, and perhaps a tag.
func (d *Draft) install(manifest *Manifest, root objstore.Object) (*Manifest, error) {
	c, final := d.catalog, d.catalog.directory(manifest.ID)
	defer c.files.Acquire(manifest.ID)()
	if here, err := c.AcquireID(manifest.ID); err == nil { // its deletion has failed
		return here, nil
	}
	c.mu.Lock()
	manifest.Naming = cmp.Or(c.index.byID[manifest.ID], &entry{manifest: manifest}).manifest.Naming
	c.mu.Unlock()
	if err := errors.Join(os.RemoveAll(d.LayerDir()), os.RemoveAll(final), fsutil.Commit(d.Path(""), final)); err != nil {
		return nil, err
	}
	if err := fsutil.WriteJSON(filepath.Join(final, manifestFile), manifest); err != nil {
		return nil, errors.Join(err, os.RemoveAll(final))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	found := cmp.Or(c.index.byID[manifest.ID], &entry{manifest: manifest})
	manifest.Naming = found.manifest.Naming // the directory may have changed it meanwhile
	c.index.byID[manifest.ID], found.manifest, found.absent, found.deleting, found.root = found, manifest, false, false, root
	c.index.useLayers(manifest.Layers)
	return c.index.acquire(found), nil
}

// Cached returns the ids of the listed snapshots that are on this host, those that were used last first.
func (p *Copies) Cached() (ids []string) {
	c := p.catalog
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, found := range c.index.lastUsedFirst() {
		ids = append(ids, found.manifest.ID)
	}
	return ids
}

func (x *index) lastUsedFirst() (cached []*entry) {
	for _, found := range x.byTag {
		if !found.absent && found.root.Size > 0 {
			cached = append(cached, found)
		}
	}
	slices.SortFunc(cached, func(a, b *entry) int { return b.used.Compare(a.used) })
	return cached
}

// mustStay needs mu. A tenant's own copy is what its quota counts.
func (found *entry) mustStay() bool {
	m := found.manifest
	return found.refs > 0 || m.Tag == "" || found.root.Size == 0 || m.OwnLayers > 0 || (m.PoolSize != nil && *m.PoolSize > 0)
}

// Evict drops the copies that were used longest ago, until those that nothing uses are within the cache's limit.
func (p *Copies) Evict(ctx context.Context) {
	c := p.catalog
	counted := map[string]bool{}
	var copies []*Manifest
	c.mu.Lock()
	for _, found := range c.index.byID {
		for _, id := range found.manifest.Layers {
			counted[id] = counted[id] || found.mustStay()
		}
	}
	for _, found := range c.index.lastUsedFirst() {
		if !found.mustStay() {
			copies = append(copies, found.manifest)
		}
	}
	c.mu.Unlock()
	capacity := c.Cache.Limit
	for _, m := range copies {
		own := slices.DeleteFunc(slices.Clone(m.Layers), func(id string) bool { return counted[id] })
		paths, _ := c.layers.locate(ctx, own) // it may be gone
		for _, blob := range m.Brought {
			if !counted[string(blob)] {
				own, paths = append(own, string(blob)), append(paths, c.Images.Path(blob))
			}
		}
		size := fsutil.Allocated(c.statePath(m.ID))
		for _, path := range paths {
			size += fsutil.Allocated(path)
		}
		if size > capacity {
			p.evict(ctx, m)
			continue
		}
		capacity -= size
		for _, id := range own {
			counted[id] = true
		}
	}
}

func (p *Copies) evict(ctx context.Context, m *Manifest) {
	c := p.catalog
	c.mu.Lock()
	defer c.unlock(ctx)
	if found := c.index.byID[m.ID]; found != nil && found.manifest == m && !found.mustStay() {
		found.manifest, found.absent = new(m.withoutLayers()), true
		c.index.dropData(m)
	}
}
