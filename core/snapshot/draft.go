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
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/event"
)

// draft is a snapshot being written. Its directory has no manifest, so after a crash it is swept.
type draft struct {
	catalog *Catalog
	id      string
	naming  Naming
	// layers are those that it has added. They are its own until it is closed.
	layers    []string
	committed bool
	// exempt lets it pass its owner's disk quota, since it takes the place of a VM or of other layers.
	exempt bool
	// isCopy is for a snapshot that is charged for elsewhere: on another node, or as the original of a remake.
	isCopy bool
}

// newDraft reserves the caller's tag, if there is one. Close the draft when done with it.
func (c *Catalog) newDraft(ctx context.Context, naming Naming) (*draft, error) {
	if err := label.Check(naming.Labels); err != nil {
		return nil, err
	}
	naming.Owner = tenant.Caller(ctx)
	d := &draft{catalog: c, id: ident.New("snap"), naming: naming}
	if naming.Tag != "" {
		if c.isListed(naming) {
			c.refresh(ctx, naming.Tag)
		}
		if err := c.reserve(&d.naming); err != nil {
			return nil, err
		}
	}
	c.mu.Lock()
	c.drafts[d.id] = true
	c.mu.Unlock()
	if err := os.MkdirAll(d.layerDir(), 0o700); err != nil {
		d.close(ctx, nil)
		return nil, err
	}
	return d, nil
}

// ErrTagTaken is wrapped by the error for a tag that exists.
var ErrTagTaken = errors.New("already exists")

func (c *Catalog) reserve(naming *Naming) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := label.CheckTag(naming.Tag); err != nil {
		return err
	}
	if pending, ok := c.pending[naming.key()]; ok && pending.Failure == nil {
		return errBeingWritten(naming.Tag)
	}
	if present := c.byTag[naming.key()]; present != nil && !naming.Replace {
		return errdefs.Conflict.Errorf("snapshot %s %w", naming.Tag, ErrTagTaken)
	} else if present != nil {
		naming.Shared, naming.PoolSize = cmp.Or(naming.Shared, present.manifest.Shared), present.manifest.PoolSize
	}
	c.pending[naming.key()] = Summary{Naming: *naming, CreatedAt: time.Now()}
	return nil
}

func (d *draft) path(name string) string { return filepath.Join(d.catalog.directory(d.id), name) }
func (d *draft) layerDir() string        { return d.path("layer") }

// addLayer hands a finished layer directory to the storage backend, and returns its id.
func (d *draft) addLayer(ctx context.Context, staged string) (string, error) {
	id := ident.New("layer")
	return id, d.addLayerAs(ctx, id, staged)
}

func (d *draft) addLayerAs(ctx context.Context, id, staged string) error {
	d.layers = append(d.layers, id)
	d.catalog.Retain(Ref{Layers: []string{id}})
	if err := d.charge(id, staged); err != nil {
		return err
	}
	_, err := d.catalog.storage().AddLayer(context.WithoutCancel(ctx), &storage.AddLayerRequest{Id: id, Staged: staged})
	return err
}

// commit makes the snapshot visible, and returns it held. One with a tag is always durable.
func (d *draft) commit(ctx context.Context, manifest Manifest, durable bool) (*Manifest, error) {
	c := d.catalog
	manifest.Format, manifest.ID, manifest.Naming, manifest.CreatedAt = Format, d.id, d.naming, time.Now().UTC()
	if err := os.RemoveAll(d.layerDir()); err != nil {
		return nil, err
	}
	if err := d.charge(d.id, d.path(stateFile)); err != nil {
		return nil, err
	}
	c.mu.Lock()
	manifest.OwnLayers = c.countOwn(manifest.Layers)
	c.mu.Unlock()
	if durable || manifest.Tag != "" {
		if _, err := c.storage().PersistLayers(ctx, &storage.Chain{Layers: manifest.Layers}); err != nil {
			return nil, err
		}
		if err := errors.Join(fsutil.Sync(d.path(stateFile)), fsutil.Sync(c.Dir), fsutil.Sync(filepath.Dir(c.Dir))); err != nil {
			return nil, err
		}
	}
	if err := fsutil.WriteJSON(d.path(manifestFile), &manifest); err != nil {
		return nil, err
	}
	var root objstore.Object
	if c.isListed(manifest.Naming) {
		var err error
		if root, err = c.list(ctx, &manifest); err != nil {
			return nil, err
		}
	}
	var unused garbage
	defer func() { c.discard(ctx, unused) }()
	c.mu.Lock()
	defer c.mu.Unlock()
	if replaced := c.byTag[manifest.key()]; replaced != nil {
		// If a power cut brings its tag back, the newer keeps it.
		if err := c.untag(replaced, &unused); !fsutil.Changed(err) {
			return nil, err
		}
	}
	d.committed = true
	delete(c.pending, manifest.key())
	delete(c.drafts, d.id)
	c.add(&manifest)
	c.byID[manifest.ID].root = root
	c.dropBrought()
	c.addStep(c.byID[manifest.ID])
	c.addRemade(c.byID[manifest.ID])
	if manifest.Tag != "" {
		c.Events.Publish(event.Created, c.Summarize(&manifest))
	}
	c.retain(manifest.Ref())
	c.scheduleExpiry(c.byID[manifest.ID])
	if c.isTooDeep(&manifest) {
		c.scheduleCompaction()
	}
	return &manifest, nil
}

// publish is commit for a caller that needs no hold.
func (d *draft) publish(ctx context.Context, manifest Manifest) (Summary, error) {
	committed, err := d.commit(ctx, manifest, true)
	if err != nil {
		return Summary{}, err
	}
	defer d.catalog.Release(ctx, committed.Ref())
	return d.catalog.Summarize(committed), nil
}

// close discards a draft that was not committed. If failure is not nil, its tag stays listed with that.
func (d *draft) close(ctx context.Context, failure error) {
	c := d.catalog
	defer c.Release(ctx, Ref{Layers: d.layers})
	if d.committed {
		return
	}
	c.discard(ctx, garbage{snapshots: []string{d.id}})
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.dropBrought()
	c.refund(d.id)
	delete(c.drafts, d.id)
	if summary := c.pending[d.naming.key()]; failure != nil && d.naming.Tag != "" {
		summary.Failure = failure
		c.pending[d.naming.key()] = summary
	} else {
		delete(c.pending, d.naming.key())
	}
}

// childOf returns the start of a manifest for a snapshot that stands on parent.
func (c *Catalog) childOf(parent *Manifest) Manifest {
	c.mu.Lock()
	defer c.mu.Unlock()
	child := parent.rootCopy()
	child.ImageLayers = parent.ImageLayers
	child.Layers, child.Ancestors = slices.Clip(parent.Layers), c.stillTagged(append(slices.Clip(parent.Ancestors), parent.ID))
	return child
}
