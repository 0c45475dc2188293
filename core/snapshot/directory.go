package snapshot

import (
	"bytes"
	"context"
	"encoding/json"
	"log/slog"
	"path/filepath"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/snapshot/recipe"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/event"
)

// Directory is a cluster's list of tags, which it mirrors in the catalog. No call is made under the catalog's lock.
type Directory interface {
	// StoreOf returns the place of the snapshot with an id.
	StoreOf(id string) Transfer
	// Refresh mirrors some keys, or with none all, as they are now. While that cannot be learnt, it does nothing.
	Refresh(ctx context.Context, keys ...string)
	// Publish fails with ErrTagTaken, unless the listing replaces.
	Publish(ctx context.Context, listing Listing) error
	// Amend and Withdraw do nothing once the tag is another snapshot's.
	Amend(ctx context.Context, m *Manifest, edit func(*Naming)) error
	Withdraw(ctx context.Context, m *Manifest) error
}

// Listing is a tag in a cluster. Its manifest names no layers, since each node has ids of its own for them.
type Listing struct {
	Manifest Manifest        `json:"manifest"`
	Root     objstore.Object `json:"root"`
}

// Key is the name under which a directory files the tag.
func (n Naming) Key() string { return n.key() }

// isListed is false for a checkpoint, which would put a push before each step.
func (c *Catalog) isListed(n Naming) bool { return c.Directory != nil && n.Tag != "" && !n.Checkpoint }

func (m *Manifest) withoutLayers() Manifest {
	bare := *m
	bare.Layers, bare.ImageLayers, bare.OwnLayers, bare.Brought, bare.LastStep = nil, 0, 0, nil, ""
	return bare
}

// refresh covers all that a tag may mean to the caller, or with "" all tags.
func (c *Catalog) refresh(ctx context.Context, tag string) {
	if c.Directory != nil && tag == "" {
		c.Directory.Refresh(ctx)
	} else if c.Directory != nil {
		c.Directory.Refresh(ctx, slices.Compact([]string{tenant.Key(tenant.Caller(ctx), tag), tenant.Key(tenant.Admin, tag)})...)
	}
}

// list stores a snapshot, and then gives it its tag in the cluster.
func (c *Catalog) list(ctx context.Context, manifest *Manifest) (objstore.Object, error) {
	root, err := c.send(ctx, manifest, c.Directory.StoreOf(manifest.ID))
	if err != nil {
		return root, err
	}
	listing := Listing{manifest.withoutLayers(), root}
	// The stages may be long, and come with the rest from the store. A blank one says that there are any.
	listing.Manifest.Recipe.Stages = make([]recipe.Stage, min(len(manifest.Recipe.Stages), 1))
	return root, c.Directory.Publish(ctx, listing)
}

// Contribute lists a tag that the host had before it joined.
func (c *Catalog) Contribute(ctx context.Context, m *Manifest) error {
	held, err := c.AcquireID(m.ID)
	if err != nil {
		return err
	}
	defer c.Release(ctx, held.Ref())
	_, err = c.list(ctx, held)
	return err
}

// Listed returns the snapshots whose tags belong in the directory. Those that are not on this host have no layers.
func (c *Catalog) Listed() (all []*Manifest) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, found := range c.byTag {
		if c.isListed(found.manifest.Naming) {
			all = append(all, found.manifest)
		}
	}
	return all
}

// Mirror makes a key mean what the directory says: a listing, or with nil nothing.
func (c *Catalog) Mirror(ctx context.Context, key string, listing *Listing) {
	var unused garbage
	defer func() { c.discard(ctx, unused) }()
	c.mu.Lock()
	defer c.mu.Unlock()
	if listing != nil && c.drafts[listing.Manifest.ID] { // its commit is about to do all this
		return
	}
	var err error
	if old := c.byTag[key]; old != nil && c.isListed(old.manifest.Naming) && (listing == nil || listing.Manifest.ID != old.manifest.ID) {
		err = c.untag(old, &unused)
	}
	if err == nil && listing != nil {
		err = c.mirror(*listing)
	}
	if err != nil {
		slog.Warn("following a change of the cluster's snapshots", "tag", key, "error", err)
	}
}

func (c *Catalog) mirror(listing Listing) error {
	found := c.byID[listing.Manifest.ID]
	if found == nil {
		found = &entry{manifest: new(listing.Manifest.withoutLayers()), absent: true}
		found.manifest.migrate()
		c.byID[listing.Manifest.ID] = found
	}
	found.root = listing.Root
	was, _ := json.Marshal(found.manifest.Naming)
	if is, _ := json.Marshal(listing.Manifest.Naming); !bytes.Equal(was, is) {
		renamed := *found.manifest
		if renamed.Naming = listing.Manifest.Naming; !found.absent {
			if err := fsutil.WriteJSON(filepath.Join(c.directory(renamed.ID), manifestFile), &renamed); !fsutil.Changed(err) {
				return err
			}
		}
		found.manifest = &renamed
	}
	if key := found.manifest.key(); c.byTag[key] != found {
		c.byTag[key] = found
		c.scheduleExpiry(found)
		c.Events.Publish(event.Created, c.Summarize(found.manifest))
	}
	return nil
}

// withdraw lets go of the lock, which it needs, while it takes tags out of the directory.
func (c *Catalog) withdraw(ctx context.Context, chosen []*entry) error {
	var listed []*Manifest
	for _, found := range chosen {
		if c.isListed(found.manifest.Naming) {
			listed = append(listed, found.manifest)
		}
	}
	if len(listed) == 0 {
		return nil
	}
	c.mu.Unlock()
	defer c.mu.Lock()
	for _, m := range listed {
		if err := c.Directory.Withdraw(ctx, m); err != nil {
			return err
		}
	}
	return nil
}
