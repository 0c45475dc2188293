package snapshot

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/fsutil"
	"github.com/forkd/forkd/core/ident"
	"github.com/forkd/forkd/core/plugin/storage"
)

// draft is a snapshot being written. Its folder has no manifest, so after a crash it is swept.
type draft struct {
	catalog   *Catalog
	id, tag   string
	committed bool
}

// newDraft reserves the tag. Close the draft when done with it.
func (c *Catalog) newDraft(ctx context.Context, tag string) (*draft, error) {
	if err := c.reserve(tag); err != nil {
		return nil, err
	}
	d := &draft{catalog: c, id: ident.New("snap"), tag: tag}
	if err := os.MkdirAll(d.layerDir(), 0o700); err != nil {
		d.close(ctx)
		return nil, err
	}
	return d, nil
}

func (c *Catalog) reserve(tag string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, err := c.tagged(tag)
	switch {
	case err == nil:
		return errdefs.Invalid.Errorf("snapshot %s already exists", tag)
	case !errors.Is(err, errdefs.NotFound):
		return err
	}
	c.writing[tag] = time.Now()
	return nil
}

func (d *draft) path(name string) string { return filepath.Join(d.catalog.folder(d.id), name) }
func (d *draft) layerDir() string        { return d.path("layer") }

// commit puts the draft's layer on top of the manifest's, and makes the snapshot durable and visible.
func (d *draft) commit(ctx context.Context, manifest Manifest) (Summary, error) {
	c := d.catalog
	if _, err := c.backends.Storage.Client.AddLayer(context.WithoutCancel(ctx), &storage.AddLayerRequest{Id: d.id, Staged: d.layerDir()}); err != nil {
		return Summary{}, err
	}
	manifest.Format, manifest.ID, manifest.Tag = Format, d.id, d.tag
	manifest.CreatedAt, manifest.Hypervisor = time.Now().UTC(), platformOf(c.backends)
	manifest.Layers = append(manifest.Layers, d.id)
	if _, err := c.backends.Storage.Client.PersistLayers(ctx, &storage.Chain{Layers: manifest.Layers}); err != nil {
		return Summary{}, err
	}
	if err := errors.Join(fsutil.Sync(d.path(stateFile)), fsutil.Sync(c.dir), fsutil.Sync(filepath.Dir(c.dir))); err != nil {
		return Summary{}, err
	}
	if err := fsutil.WriteJSON(d.path(manifestFile), &manifest); err != nil {
		return Summary{}, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.writing, d.tag)
	c.add(&manifest)
	d.committed = true
	return c.summarize(&manifest), nil
}

// close discards a draft that was not committed.
func (d *draft) close(ctx context.Context) {
	if d.committed {
		return
	}
	if err := d.catalog.erase(ctx, d.id, []string{d.id}); err != nil {
		slog.Warn("removing an unfinished snapshot", "snapshot", d.id, "error", err)
	}
	d.catalog.mu.Lock()
	defer d.catalog.mu.Unlock()
	delete(d.catalog.writing, d.tag)
}
