package snapshot

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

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

// Acquire returns the caller's snapshot of a tag, or else the shared one, held. Release its Ref.
func (c *Catalog) Acquire(ctx context.Context, tag string) (*Manifest, error) {
	c.refresh(ctx, tag)
	c.mu.Lock()
	found, err := c.tagged(tenant.Caller(ctx), tag)
	if err == nil && found.absent {
		stored := Stored{found.manifest.ID, found.root}
		c.mu.Unlock()
		return c.Import(ctx, stored)
	}
	defer c.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return c.take(found), nil
}

func (c *Catalog) take(found *entry) *Manifest {
	found.used = time.Now()
	c.retain(found.manifest.Ref())
	return found.manifest
}

// Resolve is Take without a hold or a fetch. The root is zero for a snapshot that is in no store.
func (c *Catalog) Resolve(ctx context.Context, tag string) (Listing, error) {
	c.refresh(ctx, tag)
	c.mu.Lock()
	defer c.mu.Unlock()
	found, err := c.tagged(tenant.Caller(ctx), tag)
	if err != nil {
		return Listing{}, err
	}
	return Listing{found.manifest.withoutLayers(), found.root}, nil
}

// Peek returns the caller's own snapshot of a tag without a hold, or nil.
func (c *Catalog) Peek(ctx context.Context, tag string) *Manifest {
	c.mu.Lock()
	defer c.mu.Unlock()
	if found := c.byTag[tenant.Key(tenant.Caller(ctx), tag)]; found != nil {
		return found.manifest
	}
	return nil
}

// AcquireID is Take for a snapshot's id.
func (c *Catalog) AcquireID(id string) (*Manifest, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	found := c.byID[id]
	if found == nil || found.absent {
		return nil, errdefs.NotFound.Errorf("snapshot %s not found", id)
	}
	return c.take(found), nil
}

// takeStep is Take for a cached step, and returns nil if there is none.
func (c *Catalog) takeStep(key string) *Manifest {
	c.mu.Lock()
	defer c.mu.Unlock()
	found := c.byStep[key]
	if found == nil {
		return nil
	}
	return c.take(found)
}

// Retain takes holds again: on what is held already, or at start-up.
func (c *Catalog) Retain(holds ...Ref) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, hold := range holds {
		c.retain(hold)
	}
}

func (c *Catalog) retain(hold Ref) {
	if found := c.byID[hold.Snapshot]; found != nil {
		found.refs++
	}
	c.useLayers(hold.Layers)
}

// Release ends holds, and removes what nothing needs any more.
func (c *Catalog) Release(ctx context.Context, holds ...Ref) {
	var unused garbage
	c.mu.Lock()
	for _, hold := range holds {
		c.dropLayers(hold.Layers, &unused)
		if found := c.byID[hold.Snapshot]; found != nil {
			found.refs--
			c.collect(found, &unused)
		}
	}
	c.mu.Unlock()
	c.discard(ctx, unused)
}

// garbage is found under the lock, and erased outside it.
type garbage struct{ snapshots, layers []string }

func (c *Catalog) useLayers(ids []string) {
	for _, id := range ids {
		c.layerUsers[id]++
	}
}

func (c *Catalog) dropLayers(ids []string, unused *garbage) {
	for _, id := range ids {
		if c.layerUsers[id]--; c.layerUsers[id] == 0 {
			delete(c.layerUsers, id)
			c.refund(id)
			unused.layers = append(unused.layers, id)
		}
	}
}

func (c *Catalog) collect(found *entry, unused *garbage) {
	if found.refs > 0 || found.manifest.Tag != "" {
		return
	}
	delete(c.byID, found.manifest.ID)
	if c.byStep[found.manifest.StepKey] == found {
		delete(c.byStep, found.manifest.StepKey)
	}
	c.dropData(found.manifest, unused)
}

func (c *Catalog) dropData(m *Manifest, unused *garbage) {
	c.refund(m.ID)
	if len(m.Brought) > 0 {
		c.dropBrought()
	}
	unused.snapshots = append(unused.snapshots, m.ID)
	c.dropLayers(m.Layers, unused)
	c.dropRemade(m, unused)
	if step := c.byID[m.LastStep]; step != nil {
		step.refs--
		c.collect(step, unused)
	}
}

// discard leaves what it cannot erase to the next Sweep.
func (c *Catalog) discard(ctx context.Context, unused garbage) {
	if c.Directory != nil && len(unused.snapshots) > 0 {
		c.directories.Lock()
		defer c.directories.Unlock()
		unused.snapshots = slices.DeleteFunc(unused.snapshots, c.isHere) // it was fetched again meanwhile
	}
	if err := c.erase(context.WithoutCancel(ctx), unused); err != nil {
		slog.Warn("removing a snapshot's data", "error", err)
	}
}

// erase removes manifests first, so that a crash never leaves one without its data.
func (c *Catalog) erase(ctx context.Context, unused garbage) error {
	var errs []error
	for _, id := range unused.snapshots {
		if err := os.RemoveAll(filepath.Join(c.directory(id), manifestFile)); err != nil {
			return err
		}
		errs = append(errs, os.RemoveAll(c.directory(id)))
	}
	for _, id := range unused.layers {
		_, err := c.storage().RemoveLayer(ctx, &storage.Layer{Id: id})
		if err == nil {
			err = c.arrivals.drop(id)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// Sweep removes all that belongs to nobody, and starts the work in the background. It runs at start-up, before any draft.
func (c *Catalog) Sweep(ctx context.Context) error {
	ids, dirsErr := plugin.IDsIn(c.Dir)
	stored, storedErr := c.storage().List(ctx, &storage.ListRequest{})
	if err := errors.Join(dirsErr, storedErr); err != nil {
		return err
	}
	if err := cmp.Or(c.resumeArrivals(ctx), c.arrivals.listenIfAsked()); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var unused garbage
	for _, id := range stored.GetLayers() {
		if c.layerUsers[id] == 0 {
			unused.layers = append(unused.layers, id)
		}
	}
	for _, id := range ids {
		if found := c.byID[id]; found != nil {
			c.collect(found, &unused)
		} else {
			unused.snapshots = append(unused.snapshots, id)
		}
	}
	var blobs []image.Digest
	for _, found := range c.byID {
		blobs = append(blobs, found.manifest.blobs()...)
		c.scheduleExpiry(found)
	}
	c.scheduleCompaction()
	return errors.Join(c.restoreCharges(ctx), c.erase(ctx, unused), c.Images.Prune(ctx, blobs))
}
