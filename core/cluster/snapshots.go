package cluster

import (
	"cmp"
	"context"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
)

// refreshTimeout is how long a spawn waits to learn whether its tag has just changed.
const refreshTimeout = 2 * time.Second

// tags is the catalog's Directory.
type tags struct{ *Cluster }

// Tags returns the cluster's list of snapshots.
func (c *Cluster) Tags() snapshot.Directory { return tags{c} }

func (c tags) StoreOf(id string) snapshot.Transfer {
	return snapshot.Transfer{URL: c.urlOf(id), Access: c.access}
}

func (c tags) Refresh(ctx context.Context, keys ...string) {
	if !c.inTouch.Load() {
		return
	}
	asking, cancel := context.WithTimeout(ctx, refreshTimeout)
	defer cancel()
	if len(keys) == 0 && c.listings.Reload(asking) == nil {
		c.mirrorTags(ctx)
	}
	for _, key := range keys {
		if _, err := c.listings.Get(asking, key); err == nil {
			c.mirrorTag(ctx, key)
		}
	}
}

func (c *Cluster) mirrorTag(ctx context.Context, key string) {
	if unlock, err := c.tagTurns.Lock(ctx, key); err == nil {
		defer unlock()
		c.Snapshots.Mirror(ctx, key, c.listings.Cached(key))
	}
}

func (c *Cluster) mirrorTags(ctx context.Context) {
	listed := c.listings.All()
	for _, own := range c.Snapshots.Listed() {
		listed[own.Key()] = nil
	}
	for key := range listed {
		c.mirrorTag(ctx, key)
	}
}

// change returns once no mirroring of an older state is under way.
func (c tags) change(ctx context.Context, key string, edit func(*snapshot.Listing) (*snapshot.Listing, error)) error {
	if c.started.Load() {
		if err := c.requireTouch("changing a snapshot"); err != nil {
			return err
		}
	}
	ctx = context.WithoutCancel(ctx)
	_, err := c.listings.Change(ctx, key, edit)
	if err == nil && c.started.Load() {
		c.mirrorTag(ctx, key)
	}
	return err
}

func (c tags) Publish(ctx context.Context, listing snapshot.Listing) error {
	return c.change(ctx, listing.Manifest.Key(), func(current *snapshot.Listing) (*snapshot.Listing, error) {
		if m := listing.Manifest; current != nil && current.Manifest.ID != m.ID && !m.Replace {
			return nil, errdefs.Conflict.Errorf("snapshot %s %w", m.Tag, snapshot.ErrTagTaken)
		}
		return &listing, nil
	})
}

func (c tags) Amend(ctx context.Context, m *snapshot.Manifest, edit func(*snapshot.Naming)) error {
	return c.change(ctx, m.Key(), func(current *snapshot.Listing) (*snapshot.Listing, error) {
		if current == nil || current.Manifest.ID != m.ID {
			return current, nil
		}
		amended := *current
		edit(&amended.Manifest.Naming)
		return &amended, nil
	})
}

func (c tags) Withdraw(ctx context.Context, m *snapshot.Manifest) error {
	return c.change(ctx, m.Key(), func(current *snapshot.Listing) (*snapshot.Listing, error) {
		if cmp.Or(current, &snapshot.Listing{}).Manifest.ID == m.ID {
			return nil, nil
		}
		return current, nil
	})
}
