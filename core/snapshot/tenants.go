package snapshot

import (
	"context"

	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/tenant"
)

// Key files the tag among those of all owners.
func (n Naming) Key() string { return tenant.Key(n.Owner, n.Tag) }

// IsShared reports whether every tenant may use the snapshot. Unless the administrator has said, only the default one is.
func (n Naming) IsShared() bool {
	if n.Shared != nil {
		return *n.Shared
	}
	return n.Owner == tenant.Admin && n.Tag == label.DefaultTag && n.BranchedFrom == ""
}

// VisibleTo reports whether a caller may know of the snapshot.
func (n Naming) VisibleTo(caller string) bool { return n.Owner == caller || n.IsShared() }

// Has reports whether a tag names a snapshot that the caller can use.
func (c *Catalog) Has(ctx context.Context, tag string) bool {
	_, err := c.find(ctx, tag)
	return err == nil
}

// Share lets every tenant use one of the administrator's snapshots, or ends that. What they have made from it stays theirs.
func (c *Catalog) Share(ctx context.Context, tag string, shared bool) (Summary, error) {
	if err := tenant.RequireAdmin(ctx, "sharing a snapshot"); err != nil {
		return Summary{}, err
	}
	return c.amend(ctx, tag, func(naming *Naming) { naming.Shared = &shared })
}

// amend changes one of the administrator's snapshots, who is the caller.
func (c *Catalog) amend(ctx context.Context, tag string, edit func(*Naming)) (Summary, error) {
	found, err := c.find(ctx, tag)
	if err != nil {
		return Summary{}, err
	}
	changed := *found.manifest
	if edit(&changed.Naming); c.isListed(changed.Naming) {
		return c.Summarize(&changed), c.Directory.Amend(ctx, &changed, edit)
	}
	return c.Summarize(&changed), c.rewrite(ctx, changed.ID, func(m *Manifest) { edit(&m.Naming) })
}

// EraseOwned deletes all the caller's tags on this host.
func (c *Catalog) EraseOwned(ctx context.Context) error {
	c.forgetFailures(tenant.Caller(ctx), func(string) bool { return true })
	defer c.AwaitErasures()
	return c.untag(ctx, c.matching(tenant.Caller(ctx), nil)...)
}
