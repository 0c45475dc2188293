package snapshot

import (
	"context"
	"log/slog"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/tenant"
)

// charge is what a layer, a snapshot's directory or a blob counts for against a tenant's disk quota.
// Each is charged once, however many snapshots stand on it.
type charge struct {
	owner string
	bytes int64
}

// charge counts the files at path under an id, unless they are past the quota.
func (d *draft) charge(id, path string) error {
	c, owner := d.catalog, d.naming.Owner
	if owner == tenant.Admin || d.isCopy {
		return nil
	}
	bytes := fsutil.Allocated(path)
	if d.exempt {
		c.Tenants.CountDisk(owner, bytes)
	} else if err := c.Tenants.ChargeDisk(owner, bytes); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.refund(id)
	c.charges[id] = charge{owner, bytes}
	return nil
}

// refund needs the lock.
func (c *Catalog) refund(id string) {
	if paid, ok := c.charges[id]; ok {
		c.Tenants.CountDisk(paid.owner, -paid.bytes)
		delete(c.charges, id)
	}
}

// countOwn returns how many of a chain's layers are a tenant's. They are the last ones. It needs the lock.
func (c *Catalog) countOwn(layers []string) (count int) {
	for _, id := range slices.Backward(layers) {
		if _, charged := c.charges[id]; !charged {
			break
		}
		count++
	}
	return count
}

// restoreCharges counts what the last daemon had charged. It needs the lock.
func (c *Catalog) restoreCharges(ctx context.Context) error {
	for _, found := range c.byID {
		m := found.manifest
		for _, blob := range m.Brought {
			c.brought[blob] = true
		}
		if m.Owner == tenant.Admin {
			continue
		}
		own := m.Layers[len(m.Layers)-m.OwnLayers:]
		directories, err := c.locate(ctx, own)
		if err != nil {
			return err
		}
		paths := map[string]string{m.ID: c.statePath(m.ID)}
		for i, id := range own {
			paths[id] = directories[i]
		}
		for _, blob := range m.Brought {
			paths[string(blob)] = c.Images.Path(blob)
		}
		for id, path := range paths {
			if _, charged := c.charges[id]; !charged {
				c.charges[id] = charge{m.Owner, fsutil.Allocated(path)}
				c.Tenants.CountDisk(m.Owner, c.charges[id].bytes)
			}
		}
	}
	return nil
}

// adoptBlob takes a kernel or an image from a pack.
func (d *draft) adoptBlob(path string, blob image.Digest) error {
	c := d.catalog
	if d.naming.Owner != tenant.Admin || d.isCopy {
		if err := d.charge(string(blob), path); err != nil {
			return err
		}
		c.mu.Lock()
		c.brought[blob] = true
		c.mu.Unlock()
	}
	return c.Images.Adopt(path, blob)
}

// broughtOf returns the blobs that tenants' packs have brought.
func (c *Catalog) broughtOf(blobs []image.Digest) []image.Digest {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(blobs, func(blob image.Digest) bool { return !c.brought[blob] })
}

// dropBrought removes the blobs of tenants' packs that no snapshot names. It needs the lock,
// and waits while a tag is being written, since a build or an unpack may count on one.
func (c *Catalog) dropBrought() {
	if len(c.brought) == 0 || c.copying > 0 {
		return
	}
	for _, pending := range c.pending {
		if pending.Failure == nil {
			return
		}
	}
	unused := map[image.Digest]bool{}
	for blob := range c.brought {
		unused[blob] = true
	}
	for _, found := range c.byID {
		for _, blob := range found.manifest.blobs() {
			if !found.absent {
				delete(unused, blob)
			}
		}
	}
	for blob := range unused {
		if err := c.Images.Discard(blob); err != nil {
			slog.Warn("removing what a pack had brought", "blob", blob, "error", err)
		}
		delete(c.brought, blob)
		c.refund(string(blob))
	}
}
