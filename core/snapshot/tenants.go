package snapshot

import (
	"context"
	"path/filepath"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
)

// key files the tag among those of all owners.
func (n Naming) key() string { return tenant.Key(n.Owner, n.Tag) }

// IsShared reports whether every tenant may use the snapshot. Unless the administrator has said, only the default one is.
func (n Naming) IsShared() bool {
	if n.Shared != nil {
		return *n.Shared
	}
	return n.Owner == tenant.Admin && n.Tag == label.DefaultTag && n.BranchedFrom == ""
}

// VisibleTo reports whether a caller may know of the snapshot.
func (n Naming) VisibleTo(caller string) bool { return n.Owner == caller || n.IsShared() }

// visible returns what a tag means to a caller: its own snapshot, or else a shared one. It needs the lock.
func (c *Catalog) visible(caller, tag string) *entry {
	if own := c.byTag[tenant.Key(caller, tag)]; own != nil {
		return own
	}
	if other := c.byTag[tenant.Key(tenant.Admin, tag)]; other != nil && other.manifest.IsShared() {
		return other
	}
	return nil
}

// Has reports whether a tag names a snapshot that the caller can use.
func (c *Catalog) Has(ctx context.Context, tag string) bool {
	c.refresh(ctx, tag)
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.visible(tenant.Caller(ctx), tag) != nil
}

// owned is tagged for a call that changes the snapshot.
func (c *Catalog) owned(caller, tag string) (*entry, error) {
	found, err := c.tagged(caller, tag)
	if err == nil && found.manifest.Owner != caller {
		return nil, errdefs.Forbidden.Errorf("snapshot %s is the administrator's, and is shared read-only", tag)
	}
	return found, err
}

// Share lets every tenant use one of the administrator's snapshots, or ends that. What they have made from it stays theirs.
func (c *Catalog) Share(ctx context.Context, tag string, shared bool) (Summary, error) {
	if err := tenant.RequireAdmin(ctx, "sharing a snapshot"); err != nil {
		return Summary{}, err
	}
	return c.amend(tag, func(naming *Naming) { naming.Shared = &shared })
}

// amend changes one of the administrator's snapshots.
func (c *Catalog) amend(tag string, edit func(*Naming)) (Summary, error) {
	if c.Directory != nil {
		listing, err := c.Resolve(context.Background(), tag)
		if err == nil && c.isListed(listing.Manifest.Naming) {
			edit(&listing.Manifest.Naming)
			return c.Summarize(&listing.Manifest), c.Directory.Amend(context.Background(), &listing.Manifest, edit)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	found, err := c.owned(tenant.Admin, tag)
	if err != nil {
		return Summary{}, err
	}
	changed := *found.manifest
	edit(&changed.Naming)
	if err = fsutil.WriteJSON(filepath.Join(c.directory(changed.ID), manifestFile), &changed); fsutil.Changed(err) {
		found.manifest = &changed
	}
	return c.Summarize(found.manifest), err
}

// EraseOwned deletes all the caller's tags on this host.
func (c *Catalog) EraseOwned(ctx context.Context) error {
	caller := tenant.Caller(ctx)
	var unused garbage
	defer func() { c.discard(ctx, unused) }()
	c.mu.Lock()
	defer c.mu.Unlock()
	for key, pending := range c.pending {
		if pending.Owner == caller {
			c.forgetFailure(key)
		}
	}
	return c.untagAll(c.matching(caller, nil), &unused)
}

// matching returns an owner's snapshots that have the labels. It needs the lock.
func (c *Catalog) matching(owner string, labels map[string]string) (chosen []*entry) {
	for _, found := range c.byTag {
		if found.manifest.Owner == owner && label.Match(found.manifest.Labels, labels) {
			chosen = append(chosen, found)
		}
	}
	return chosen
}
