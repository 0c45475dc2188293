package snapshot

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"slices"

	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/snapshot/recipe"
	"github.com/forkd/forkd/core/tenant"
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

// isListed is false for a checkpoint, which would put a push before each step.
func (c *Catalog) isListed(n Naming) bool { return c.Directory != nil && n.Tag != "" && !n.Checkpoint }

func (m *Manifest) withoutLayers() Manifest {
	bare := *m
	bare.Layers, bare.ImageLayers, bare.OwnLayers, bare.Brought, bare.LastStep, bare.OtherSteps = nil, 0, 0, nil, "", nil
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
func (p *Copies) list(ctx context.Context, manifest *Manifest) (objstore.Object, error) {
	root, err := p.catalog.Transfers.send(ctx, manifest, p.catalog.Directory.StoreOf(manifest.ID))
	if err != nil {
		return root, err
	}
	listing := Listing{manifest.withoutLayers(), root}
	// The stages may be long, and come with the rest from the store. A blank one says that there are any.
	listing.Manifest.Recipe.Stages = make([]recipe.Stage, min(len(manifest.Recipe.Stages), 1))
	return root, p.catalog.Directory.Publish(ctx, listing)
}

// Contribute lists a tag that the host had before it joined.
func (p *Copies) Contribute(ctx context.Context, m *Manifest) error {
	acquired, err := p.catalog.AcquireID(m.ID)
	if err != nil {
		return err
	}
	defer p.catalog.Release(ctx, acquired.Ref())
	_, err = p.list(ctx, acquired)
	return err
}

// Listed returns the snapshots whose tags belong in the directory. Those that are not on this host have no layers.
func (p *Copies) Listed() []*Manifest {
	return p.catalog.manifests(func(m *Manifest) bool { return p.catalog.isListed(m.Naming) })
}

// Mirror makes a key mean what the directory says: a listing, or with nil nothing. It does I/O only if that is a change.
func (p *Copies) Mirror(ctx context.Context, key string, listing *Listing) {
	if err := p.mirror(ctx, key, listing); err != nil {
		slog.Warn("following a change of the cluster's snapshots", "tag", key, "error", err)
	}
}

func (p *Copies) mirror(ctx context.Context, key string, listing *Listing) error {
	c := p.catalog
	c.mu.Lock()
	if listing == nil {
		old := cmp.Or(c.index.byTag[key], &entry{manifest: &Manifest{}}).manifest
		if c.mu.Unlock(); !c.isListed(old.Naming) {
			return nil
		}
		return c.untag(ctx, old)
	}
	listed := listing.Manifest.withoutLayers()
	if c.index.drafts[listed.ID] != nil { // its commit is about to do all this
		c.mu.Unlock()
		return nil
	}
	if c.index.byID[listed.ID] == nil {
		listed.migrate()
		c.index.add(&listed).absent = true
	}
	found := c.index.byID[listed.ID]
	found.root = listing.Root
	c.setManifest(found, found.manifest)
	was, _ := json.Marshal(found.manifest.Naming)
	is, _ := json.Marshal(listed.Naming)
	found.refs++
	defer c.Release(ctx, Ref{Snapshot: listed.ID})
	if c.unlock(ctx); bytes.Equal(was, is) {
		return nil
	}
	return c.rewrite(ctx, listed.ID, func(m *Manifest) { m.Naming = listed.Naming })
}
