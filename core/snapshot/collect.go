package snapshot

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/storage"
)

// collect removes a snapshot that has neither tag nor holder, with the layers
// that only it named. What it cannot remove is left to the next Sweep.
func (c *Catalog) collect(ctx context.Context, id string) {
	c.mu.Lock()
	found := c.byID[id]
	if found == nil || found.holders > 0 || found.manifest.Tag != "" {
		c.mu.Unlock()
		return
	}
	delete(c.byID, id)
	var unused []string
	for _, layer := range found.manifest.Layers {
		if c.layerUsers[layer]--; c.layerUsers[layer] == 0 {
			delete(c.layerUsers, layer)
			unused = append(unused, layer)
		}
	}
	c.mu.Unlock()
	if err := c.erase(ctx, id, unused); err != nil {
		slog.Warn("removing a snapshot's data", "snapshot", id, "error", err)
	}
}

// erase removes the manifest first, so that a crash never leaves one without its data.
func (c *Catalog) erase(ctx context.Context, id string, layers []string) error {
	if err := os.RemoveAll(filepath.Join(c.folder(id), manifestFile)); err != nil {
		return err
	}
	errs := []error{os.RemoveAll(c.folder(id))}
	for _, layer := range layers {
		_, err := c.backends.Storage.Client.RemoveLayer(context.WithoutCancel(ctx), &storage.Layer{Id: layer})
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// Sweep removes all that belongs to nobody. It runs at start-up, before any draft.
func (c *Catalog) Sweep(ctx context.Context) error {
	ids, err := plugin.IDsIn(c.dir)
	if err != nil {
		return err
	}
	for _, id := range ids {
		if c.byID[id] != nil {
			c.collect(ctx, id)
		} else if err := c.erase(ctx, id, nil); err != nil {
			return err
		}
	}
	stored, err := c.backends.Storage.Client.List(ctx, &storage.ListRequest{})
	if err != nil {
		return err
	}
	for _, layer := range stored.GetLayers() {
		if c.layerUsers[layer] == 0 {
			if _, err := c.backends.Storage.Client.RemoveLayer(ctx, &storage.Layer{Id: layer}); err != nil {
				return err
			}
		}
	}
	var blobs []image.Digest
	for _, found := range c.byID {
		machine := found.manifest.Machine
		blobs = append(blobs, machine.Kernel, machine.Initramfs, machine.Image)
	}
	return c.images.Prune(ctx, blobs)
}
