package snapshot

import (
	"cmp"
	"context"
	"errors"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/tenant"
)

// Ref keeps a snapshot even if its tag is deleted, and some layers even if
// compaction replaces them. Sandboxes store theirs.
type Ref struct {
	Snapshot string   `json:"snapshot,omitempty"`
	Layers   []string `json:"layers,omitempty"`
}

// Ref returns the reference that was acquired when the manifest was handed out.
func (m *Manifest) Ref() Ref { return Ref{Snapshot: m.ID, Layers: m.Layers} }

// Acquire returns the caller's snapshot of a tag, or else the shared one, acquired. Release its Ref.
func (c *Catalog) Acquire(ctx context.Context, tag string) (*Manifest, error) {
	c.refresh(ctx, tag)
	c.mu.Lock()
	found, err := c.index.tagged(tenant.Caller(ctx), tag)
	if err == nil && found.absent {
		stored := Stored{found.manifest.ID, found.root}
		c.mu.Unlock()
		return c.Copies.Import(ctx, stored)
	}
	defer c.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return c.index.acquire(found), nil
}

// find returns a copy of the entry that a tag means to the caller.
func (c *Catalog) find(ctx context.Context, tag string) (entry, error) {
	c.refresh(ctx, tag)
	c.mu.Lock()
	defer c.mu.Unlock()
	found, err := c.index.tagged(tenant.Caller(ctx), tag)
	return *cmp.Or(found, &entry{manifest: &Manifest{}}), err
}

// Resolve is Acquire without a reference or a fetch. The root is zero for a snapshot that is in no store.
func (c *Catalog) Resolve(ctx context.Context, tag string) (Listing, error) {
	found, err := c.find(ctx, tag)
	return Listing{found.manifest.withoutLayers(), found.root}, err
}

// Peek returns the caller's own snapshot of a tag without a reference, or nil.
func (c *Catalog) Peek(ctx context.Context, tag string) *Manifest {
	c.mu.Lock()
	defer c.mu.Unlock()
	if found := c.index.byTag[tenant.Key(tenant.Caller(ctx), tag)]; found != nil {
		return found.manifest
	}
	return nil
}

// AcquireID is Acquire for a snapshot's id.
func (c *Catalog) AcquireID(id string) (*Manifest, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	found := c.index.byID[id]
	if found == nil || found.absent || found.deleting {
		return nil, errdefs.NotFound.Errorf("snapshot %s not found", id)
	}
	return c.index.acquire(found), nil
}

// AcquireStep is Acquire for a cached step, and returns nil if there is none.
func (c *Catalog) AcquireStep(key string) *Manifest {
	c.mu.Lock()
	defer c.mu.Unlock()
	found := c.index.byStep[key]
	if found == nil {
		return nil
	}
	return c.index.acquire(found)
}

// Retain adds references: to what has one already, or at start-up.
func (c *Catalog) Retain(refs ...Ref) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, ref := range refs {
		c.index.retain(ref)
	}
}

// Release ends references, and removes what nothing needs any more.
func (c *Catalog) Release(ctx context.Context, refs ...Ref) {
	c.mu.Lock()
	defer c.unlock(ctx)
	for _, ref := range refs {
		c.index.release(ref)
	}
}

// Sweep removes all that belongs to nobody, and starts the work in the background. It runs at start-up, before any draft.
func (c *Catalog) Sweep(ctx context.Context) error {
	ids, dirsErr := plugin.IDsIn(c.Dir)
	stored, storedErr := c.layers.client.List(ctx, &storage.ListRequest{})
	if err := errors.Join(dirsErr, storedErr); err != nil {
		return err
	}
	if err := cmp.Or(c.layers.resumeLazy(ctx), c.layers.lazy.listenIfAsked()); err != nil {
		return err
	}
	c.mu.Lock()
	// erase spares those that are in use.
	c.index.unused = garbage{snapshots: ids, layers: stored.GetLayers()}
	for _, found := range c.index.byID {
		c.index.collect(found)
	}
	c.unlock(ctx)
	manifests := c.manifests(func(*Manifest) bool { return true })
	var blobs []image.Digest
	for _, m := range manifests {
		blobs = append(blobs, m.blobs()...)
	}
	err := errors.Join(c.restoreCharges(ctx, manifests), c.Images.Prune(ctx, blobs))
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, found := range c.index.byTag {
		c.scheduleExpiry(found)
	}
	c.scheduleCompaction()
	return err
}

// manifests returns those that match, without references.
func (c *Catalog) manifests(match func(*Manifest) bool) (all []*Manifest) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, found := range c.index.byID {
		if match(found.manifest) {
			all = append(all, found.manifest)
		}
	}
	return all
}
