// Package mirror keeps a node's tags and tenants the same as the cluster's, which are Kubernetes objects.
package mirror

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/cluster/kube"
	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/cluster/migration"
	"github.com/forkd/forkd/core/cluster/peer"
	"github.com/forkd/forkd/core/cluster/quota"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
)

// mirror applies each change of a table to this node, one at a time for each key.
type mirror[T any] struct {
	*kube.Table[T]
	locks keyed.Locks
	// apply gets nil for a record that is gone.
	apply func(ctx context.Context, key string, record *T) error
}

func newMirror[T any](local *membership.Local, kind kube.Kind, apply func(context.Context, string, *T) error) *mirror[T] {
	m := &mirror[T]{Table: kube.NewTable[T](local.API, kind, true), apply: apply}
	m.OnChange = func(key string) {
		if local.Started.Load() {
			go m.trySync(local.Lifetime, key)
		}
	}
	return m
}

func (m *mirror[T]) sync(ctx context.Context, key string) error {
	unlock, err := m.locks.Lock(ctx, key)
	if err != nil {
		return err
	}
	defer unlock()
	return m.apply(tenant.As(ctx, tenant.Admin), key, m.Cached(key))
}

func (m *mirror[T]) trySync(ctx context.Context, key string) {
	membership.Warn(ctx, "following a change in the cluster", m.sync(ctx, key), "name", key)
}

// syncAll covers the cluster's records and those that this node has.
func syncAll[T, Own any](ctx context.Context, m *mirror[T], own []Own, keyOf func(Own) string) {
	keys := m.All()
	for _, each := range own {
		keys[keyOf(each)] = nil
	}
	for key := range keys {
		m.trySync(ctx, key)
	}
}

// Tags is the catalog's snapshot.Directory.
type Tags struct {
	*membership.Local
	listings *mirror[snapshot.Listing]
}

// NewTags follows the cluster's tags once the node has started.
func NewTags(local *membership.Local) *Tags {
	return &Tags{local, newMirror(local, kube.Custom("Snapshot", "snapshots"), func(ctx context.Context, key string, listing *snapshot.Listing) error {
		local.Snapshots.Copies.Mirror(ctx, key, listing)
		return nil
	})}
}

// Join gives the cluster the data directory's own snapshots. The default one gives way to the cluster's, since every host makes one.
func (t *Tags) Join(ctx context.Context) error {
	for _, own := range t.Snapshots.Copies.Listed() {
		listed, err := t.listings.Get(ctx, own.Key())
		if err == nil && listed == nil {
			slog.Info("giving a snapshot to the cluster", "tag", own.Tag)
			err = t.Snapshots.Copies.Contribute(ctx, own)
		} else if err == nil && listed.Manifest.ID != own.ID {
			err = snapshot.ErrTagTaken
		}
		if isTaken := errors.Is(err, snapshot.ErrTagTaken); isTaken && own.Tag != label.DefaultTag {
			return errdefs.Conflict.Errorf("the cluster has another snapshot %s than this data directory: delete one of them, or push this one somewhere first", own.Tag)
		} else if err != nil && !isTaken {
			return fmt.Errorf("giving the snapshot %s to the cluster: %w", own.Tag, err)
		}
	}
	t.Joined = true
	return t.SaveIdentity()
}

// Stored asks the API server for the snapshots of all tags.
func (t *Tags) Stored(ctx context.Context) (stored []snapshot.Stored, err error) {
	err = t.listings.Reload(ctx)
	for _, listing := range t.listings.All() {
		stored = append(stored, snapshot.Stored{ID: listing.Manifest.ID, Root: listing.Root})
	}
	return stored, err
}

// Sync mirrors every tag as it is cached.
func (t *Tags) Sync(ctx context.Context) {
	syncAll(ctx, t.listings, t.Snapshots.Copies.Listed(), (*snapshot.Manifest).Key)
}

// Refresh asks the API server first.
func (t *Tags) Refresh(ctx context.Context, keys ...string) {
	if !t.Connected.Load() {
		return
	}
	asking, cancel := context.WithTimeout(ctx, membership.RefreshTimeout)
	defer cancel()
	if len(keys) == 0 && t.listings.Reload(asking) == nil {
		t.Sync(ctx)
	}
	for _, key := range keys {
		if _, err := t.listings.Get(asking, key); err == nil {
			t.listings.trySync(ctx, key)
		}
	}
}

// change returns once no mirroring of an older state is under way.
func (t *Tags) change(ctx context.Context, key string, write func(context.Context) error) error {
	if err := t.RequireAPI("changing a snapshot"); err != nil && t.Started.Load() {
		return err
	}
	ctx = context.WithoutCancel(ctx)
	if err := write(ctx); err != nil || !t.Started.Load() {
		return err
	}
	return t.listings.sync(ctx, key)
}

// Publish adds or replaces a tag.
func (t *Tags) Publish(ctx context.Context, listing snapshot.Listing) error {
	m := &listing.Manifest
	return t.change(ctx, m.Key(), func(ctx context.Context) error {
		_, err := t.listings.Change(ctx, m.Key(), func(current *snapshot.Listing) (*snapshot.Listing, error) {
			if current != nil && current.Manifest.ID != m.ID && !m.Replace {
				return nil, errdefs.Conflict.Errorf("snapshot %s %w", m.Tag, snapshot.ErrTagTaken)
			}
			return &listing, nil
		})
		return err
	})
}

// Amend edits a tag that is still the snapshot's.
func (t *Tags) Amend(ctx context.Context, m *snapshot.Manifest, edit func(*snapshot.Naming)) error {
	return t.change(ctx, m.Key(), func(ctx context.Context) error {
		_, err := t.listings.Update(ctx, m.Key(), func(listing *snapshot.Listing) bool {
			if listing.Manifest.ID == m.ID {
				edit(&listing.Manifest.Naming)
			}
			return listing.Manifest.ID == m.ID
		})
		return err
	})
}

// Withdraw deletes a tag that is still the snapshot's.
func (t *Tags) Withdraw(ctx context.Context, m *snapshot.Manifest) error {
	return t.change(ctx, m.Key(), func(ctx context.Context) error {
		return t.listings.Delete(ctx, m.Key(), func(listing *snapshot.Listing) bool { return listing.Manifest.ID == m.ID })
	})
}

// Tenants is the registry's tenant.Directory.
type Tenants struct {
	members *membership.Members
	peers   *peer.Endpoint
	records *mirror[tenant.Tenant]
	tags    *Tags
	quotas  *quota.Quotas
	stored  *kube.Table[migration.Record]
}

// NewTenants follows the cluster's tenants once the node has started. The last three have what is erased with a tenant.
func NewTenants(members *membership.Members, peers *peer.Endpoint, tags *Tags, quotas *quota.Quotas, stored *kube.Table[migration.Record]) *Tenants {
	records := newMirror(members.Local, kube.Custom("Tenant", "tenants"), func(ctx context.Context, name string, record *tenant.Tenant) error {
		if changed, err := members.Tenants.Mirror(ctx, name, record); err != nil || !changed {
			return err
		}
		return members.Sandboxes.ApplyTenantPolicy(ctx, name)
	})
	t := &Tenants{members, peers, records, tags, quotas, stored}
	peer.Handle(peers, "tenant", t.Refresh)
	return t
}

// Sync mirrors every tenant as it is cached.
func (t *Tenants) Sync(ctx context.Context) {
	syncAll(ctx, t.records, t.members.Tenants.List(), func(own tenant.Tenant) string { return own.Name })
}

// Change has every node Refresh, so a new token works, and an old one fails, before the administrator has the reply.
func (t *Tenants) Change(name string, edit func(*tenant.Tenant) (*tenant.Tenant, error)) error {
	ctx := t.members.Lifetime
	if err := t.members.RequireAPI("changing a tenant"); err != nil {
		return err
	} else if _, err := t.records.Change(ctx, name, edit); err != nil {
		return err
	}
	t.peers.Broadcast(ctx, t.members.Others(), "tenant", name)
	return t.records.sync(ctx, name)
}

// Refresh mirrors a tenant as the API server has it.
func (t *Tenants) Refresh(ctx context.Context, name string) error {
	if err := t.members.RequireAPI("learning of a tenant"); err != nil {
		return err
	} else if _, err := t.records.Get(ctx, name); err != nil {
		return err
	}
	return t.records.sync(t.members.Lifetime, name)
}

// Erase removes a tenant's tags, stored sandboxes and reservation, and last its record.
func (t *Tenants) Erase(ctx context.Context, name string) error {
	ctx = context.WithoutCancel(ctx)
	err := errors.Join(t.tags.listings.Reload(ctx), t.stored.Reload(ctx))
	for _, listing := range t.tags.listings.All() {
		if listing.Manifest.Owner == name {
			err = errors.Join(err, t.tags.Withdraw(ctx, &listing.Manifest))
		}
	}
	for id, record := range t.stored.All() {
		if record.Sandbox.Tenant == name {
			err = errors.Join(err, t.stored.Delete(ctx, id, nil))
		}
	}
	if err == nil {
		err = t.quotas.Reservations.Delete(ctx, name, nil)
	}
	if err != nil {
		return err
	}
	return t.Change(name, func(current *tenant.Tenant) (*tenant.Tenant, error) {
		if current != nil && current.Deleting {
			return nil, nil
		}
		return current, nil
	})
}

// DiskElsewhere is what the tenant occupies on the other nodes.
func (t *Tenants) DiskElsewhere(name string) int64 { return t.quotas.Elsewhere(name).DiskBytes }
