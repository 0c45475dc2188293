package snapshot

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/tenant"
)

// Draft is a snapshot being written. Its directory has no manifest, so after a crash it is swept.
type Draft struct {
	catalog *Catalog
	id      string
	naming  Naming
	billing Billing
	// layers are those that it has added. They are its own until it is closed.
	layers    []string
	committed bool
}

// NewDraft reserves the caller's tag, if there is one. Close the draft when done with it.
func (c *Catalog) NewDraft(ctx context.Context, naming Naming, billing Billing) (*Draft, error) {
	if err := label.Check(naming.Labels); err != nil {
		return nil, err
	}
	naming.Owner = tenant.Caller(ctx)
	d := &Draft{catalog: c, id: ident.New("snap"), naming: naming, billing: billing}
	if c.isListed(naming) {
		c.refresh(ctx, naming.Tag)
	}
	if err := d.reserve(); err != nil {
		return nil, err
	}
	if d.mayBringBlobs() {
		c.ledger.removals.Wait()
	}
	if err := os.MkdirAll(d.LayerDir(), 0o700); err != nil {
		d.Close(ctx, nil)
		return nil, err
	}
	return d, nil
}

// mayBringBlobs is true for builds, packs and copies, which count on the blobs that they find on disk.
func (d *Draft) mayBringBlobs() bool { return d.naming.Tag != "" || d.billing == Free }

// ErrTagTaken is wrapped by the error for a tag that exists.
var ErrTagTaken = errors.New("already exists")

func (d *Draft) reserve() error {
	c, naming := d.catalog, &d.naming
	c.mu.Lock()
	defer c.mu.Unlock()
	if naming.Tag == "" {
		c.index.drafts[d.id] = d
		return nil
	}
	if err := label.CheckTag(naming.Tag); err != nil {
		return err
	}
	if pending, ok := c.index.pending[naming.Key()]; ok && pending.Failure == nil {
		return errBeingWritten(naming.Tag)
	}
	if present := c.index.byTag[naming.Key()]; present != nil && !naming.Replace {
		return errdefs.Conflict.Errorf("snapshot %s %w", naming.Tag, ErrTagTaken)
	} else if present != nil {
		naming.Shared, naming.PoolSize = cmp.Or(naming.Shared, present.manifest.Shared), present.manifest.PoolSize
	}
	c.index.drafts[d.id], c.index.pending[naming.Key()] = d, Summary{Naming: *naming, CreatedAt: time.Now()}
	return nil
}

// Path names a file in the draft's directory.
func (d *Draft) Path(name string) string { return filepath.Join(d.catalog.directory(d.id), name) }

// StatePath is where the device state is to be written.
func (d *Draft) StatePath() string { return d.Path(stateFile) }

// LayerDir is an empty directory for the draft's layer.
func (d *Draft) LayerDir() string { return d.Path("layer") }

// AddLayer hands a finished layer directory to the storage backend, and returns its id.
func (d *Draft) AddLayer(ctx context.Context, staged string) (string, error) {
	id := ident.New("layer")
	return id, d.addLayerAs(ctx, id, staged)
}

func (d *Draft) addLayerAs(ctx context.Context, id, staged string) error {
	d.layers = append(d.layers, id)
	d.catalog.Retain(Ref{Layers: []string{id}})
	defer d.catalog.files.Acquire(id)()
	if err := d.charge(id, staged); err != nil {
		return err
	}
	_, err := d.catalog.layers.client.AddLayer(context.WithoutCancel(ctx), &storage.AddLayerRequest{Id: id, Staged: staged})
	return err
}

// Commit makes the snapshot visible, and returns it acquired. One with a tag is always durable.
func (d *Draft) Commit(ctx context.Context, manifest Manifest, durable bool) (*Manifest, error) {
	c := d.catalog
	manifest.Format, manifest.ID, manifest.Naming, manifest.CreatedAt = Format, d.id, d.naming, time.Now().UTC()
	if err := os.RemoveAll(d.LayerDir()); err != nil {
		return nil, err
	}
	if err := d.charge(d.id, d.StatePath()); err != nil {
		return nil, err
	}
	manifest.OwnLayers = c.ledger.countOwn(manifest.Layers)
	if durable || manifest.Tag != "" {
		if _, err := c.layers.client.PersistLayers(ctx, &storage.Chain{Layers: manifest.Layers}); err != nil {
			return nil, err
		}
		if err := errors.Join(fsutil.Sync(d.StatePath()), fsutil.Sync(c.Dir), fsutil.Sync(filepath.Dir(c.Dir))); err != nil {
			return nil, err
		}
	}
	if err := fsutil.WriteJSON(d.Path(manifestFile), &manifest); err != nil {
		return nil, err
	}
	var root objstore.Object
	if c.isListed(manifest.Naming) {
		var err error
		if root, err = c.Copies.list(ctx, &manifest); err != nil {
			return nil, err
		}
	}
	c.mu.Lock()
	defer c.unlock(ctx)
	d.committed = true
	delete(c.index.pending, manifest.Key())
	delete(c.index.drafts, d.id)
	added := c.index.add(&manifest)
	added.root = root
	c.relate(added)
	c.setManifest(added, &manifest)
	c.index.retain(manifest.Ref())
	if c.isTooDeep(&manifest) {
		c.scheduleCompaction()
	}
	return &manifest, nil
}

// Publish is Commit for a caller that needs no reference.
func (d *Draft) Publish(ctx context.Context, manifest Manifest) (Summary, error) {
	committed, err := d.Commit(ctx, manifest, true)
	if err != nil {
		return Summary{}, err
	}
	defer d.catalog.Release(ctx, committed.Ref())
	return d.catalog.Summarize(committed), nil
}

// Close discards a draft that was not committed. If failure is not nil, its tag stays listed with that.
func (d *Draft) Close(ctx context.Context, failure error) {
	c, key := d.catalog, d.naming.Key()
	c.mu.Lock()
	defer c.unlock(ctx)
	if d.mayBringBlobs() {
		defer c.index.dropBrought()
	}
	if c.index.dropLayers(d.layers); d.committed {
		return
	}
	c.index.unused.snapshots = append(c.index.unused.snapshots, d.id)
	c.unlock(ctx) // its files go before its tag is free
	c.mu.Lock()
	c.ledger.refund(d.id)
	delete(c.index.drafts, d.id)
	if summary := c.index.pending[key]; failure != nil && d.naming.Tag != "" {
		summary.Failure = failure
		c.index.pending[key] = summary
	} else {
		delete(c.index.pending, key)
	}
}

func (d *Draft) charge(id, path string) error {
	return d.catalog.ledger.charge(d.naming.Owner, d.billing, id, path)
}

// adoptBlob stores a kernel or an image from a pack or a store.
func (d *Draft) adoptBlob(path string, blob image.Digest) error {
	if err := d.charge(string(blob), path); err != nil {
		return err
	}
	if d.naming.Owner != tenant.Admin || d.billing == Free {
		d.catalog.ledger.bring(blob)
	}
	return d.catalog.Images.Adopt(path, blob)
}

// ChildOf returns the start of a manifest for a snapshot that stands on parent.
func (c *Catalog) ChildOf(parent *Manifest) Manifest {
	c.mu.Lock()
	defer c.mu.Unlock()
	child := parent.rootCopy()
	child.ImageLayers = parent.ImageLayers
	child.Layers, child.Ancestors = slices.Clip(parent.Layers), c.index.stillTagged(append(slices.Clip(parent.Ancestors), parent.ID))
	return child
}
