package cluster

import (
	"context"
	"errors"

	"github.com/forkd/forkd/core/tenant"
)

// accounts is the tenants' Directory.
type accounts struct{ *Cluster }

// Accounts returns the cluster's list of tenants.
func (c *Cluster) Accounts() tenant.Directory { return accounts{c} }

func (c accounts) Change(name string, edit func(*tenant.Tenant) (*tenant.Tenant, error)) error {
	if err := c.requireTouch("changing a tenant"); err != nil {
		return err
	} else if _, err := c.tenants.Change(c.lifetime, name, edit); err != nil {
		return err
	}
	c.tell(c.lifetime, c.others(), "tenant", name)
	return c.mirrorTenant(c.lifetime, name)
}

// answerTenant makes a new token work, and an old one fail, before the administrator has the reply.
func (c *Cluster) answerTenant(ctx context.Context, name string) (none, error) {
	if err := c.requireTouch("learning of a tenant"); err != nil {
		return none{}, err
	} else if _, err := c.tenants.Get(ctx, name); err != nil {
		return none{}, err
	}
	return none{}, c.mirrorTenant(c.lifetime, name)
}

func (c *Cluster) mirrorTenant(ctx context.Context, name string) error {
	unlock, err := c.tenantTurns.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	changed, err := c.Tenants.Mirror(ctx, name, c.tenants.Cached(name))
	if changed && err == nil {
		err = c.Sandboxes.ApplyTenantPolicy(ctx, name)
	}
	return err
}

func (c *Cluster) tryMirrorTenant(ctx context.Context, name string) {
	warnOf(ctx, "following a change of the cluster's tenants", c.mirrorTenant(ctx, name), "tenant", name)
}

func (c *Cluster) mirrorAll(ctx context.Context) {
	c.mirrorTags(ctx)
	names := c.tenants.All()
	for _, own := range c.Tenants.List() {
		names[own.Name] = nil
	}
	for name := range names {
		c.tryMirrorTenant(ctx, name)
	}
}

func (c accounts) Erase(ctx context.Context, name string) error {
	ctx = context.WithoutCancel(ctx)
	err := errors.Join(c.listings.Reload(ctx), c.kept.Reload(ctx))
	for _, listing := range c.listings.All() {
		if listing.Manifest.Owner == name {
			err = errors.Join(err, tags(c).Withdraw(ctx, &listing.Manifest))
		}
	}
	for id, record := range c.kept.All() {
		if record.Sandbox.Tenant == name {
			err = errors.Join(err, c.unkeep(ctx, id, func(*kept) bool { return true }))
		}
	}
	if err == nil {
		_, err = c.reservations.Change(ctx, reservationKey(name), func(*reservation) (*reservation, error) { return nil, nil })
	}
	if err != nil {
		return err
	}
	return c.Change(name, func(current *tenant.Tenant) (*tenant.Tenant, error) {
		if current != nil && current.Deleting {
			return nil, nil
		}
		return current, nil
	})
}

func (c accounts) DiskElsewhere(name string) int64 { return c.Elsewhere(name).DiskBytes }
