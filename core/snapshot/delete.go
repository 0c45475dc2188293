package snapshot

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/event"
)

// Descendants says what a delete does about the snapshots that descend from those it names.
type Descendants int

const (
	// Refuse fails if there are any.
	Refuse Descendants = iota
	// Cascade deletes them too.
	Cascade
	// Keep leaves them whole, with the bytes that they need.
	Keep
)

// Delete removes a tag. The data goes with its last user, so children and descendants never break.
func (c *Catalog) Delete(ctx context.Context, tag string, descendants Descendants) error {
	c.refresh(ctx, "")
	_, err := c.delete(ctx, descendants, func() ([]*entry, error) {
		if c.forgetFailure(tenant.Key(tenant.Caller(ctx), tag)) {
			return nil, nil
		}
		found, err := c.owned(tenant.Caller(ctx), tag)
		return []*entry{found}, err
	})
	return err
}

// forgetFailure reports whether the key was that of a draft that failed.
func (c *Catalog) forgetFailure(key string) bool {
	failed := c.pending[key].Failure != nil
	if failed {
		delete(c.pending, key)
	}
	return failed
}

// DeleteMatching is Delete for all that have the labels. It returns the tags that it removed.
func (c *Catalog) DeleteMatching(ctx context.Context, labels map[string]string, descendants Descendants) ([]string, error) {
	if len(labels) == 0 {
		return nil, errdefs.Invalid.Errorf("label is required, to say which snapshots to delete")
	}
	c.refresh(ctx, "")
	return c.delete(ctx, descendants, func() ([]*entry, error) { return c.matching(tenant.Caller(ctx), labels), nil })
}

// DeleteCheckpoints deletes the chosen ones of any owner, and keeps what descends from them.
func (c *Catalog) DeleteCheckpoints(ctx context.Context, chosen func(sandbox, tag string) bool) error {
	_, err := c.delete(ctx, Keep, func() (checkpoints []*entry, _ error) {
		for _, found := range c.byTag {
			if m := found.manifest; m.Checkpoint && chosen(m.BranchedFrom, m.Tag) {
				checkpoints = append(checkpoints, found)
			}
		}
		return checkpoints, nil
	})
	return err
}

// delete calls choose under the lock.
func (c *Catalog) delete(ctx context.Context, descendants Descendants, choose func() ([]*entry, error)) (tags []string, err error) {
	var unused garbage
	defer func() { c.discard(ctx, unused) }()
	c.mu.Lock()
	defer c.mu.Unlock()
	chosen, err := choose()
	if err != nil {
		return nil, err
	}
	switch below := c.descendantsOf(tenant.Caller(ctx), chosen); {
	case descendants == Cascade:
		chosen = append(below, chosen...)
	case descendants == Refuse && len(below) > 0:
		return nil, errdefs.Conflict.Errorf("%.200s has the descendants %.200s: use cascade to delete them too, or force to keep them",
			strings.Join(tagsOf(chosen), ", "), strings.Join(tagsOf(below), ", "))
	}
	tags = tagsOf(chosen)
	if err := c.withdraw(ctx, chosen); err != nil {
		return nil, err
	}
	return tags, c.untagAll(chosen, &unused)
}

func (c *Catalog) untagAll(chosen []*entry, unused *garbage) error {
	for _, found := range chosen {
		if found.manifest.Tag != "" { // or the directory was quicker
			if err := c.untag(found, unused); err != nil {
				return err
			}
		}
	}
	return nil
}

// descendantsOf returns an owner's other tagged snapshots that have one of these as an ancestor.
// A checkpoint is part of its sandbox, and so is none.
func (c *Catalog) descendantsOf(owner string, ancestors []*entry) (below []*entry) {
	ids := map[string]bool{}
	for _, ancestor := range ancestors {
		ids[ancestor.manifest.ID] = true
	}
	for _, found := range c.byTag {
		if found.manifest.Owner == owner && !found.manifest.Checkpoint && !ids[found.manifest.ID] && slices.ContainsFunc(found.manifest.Ancestors, func(id string) bool { return ids[id] }) {
			below = append(below, found)
		}
	}
	return below
}

func tagsOf(entries []*entry) []string {
	tags := make([]string, len(entries))
	for i, found := range entries {
		tags[i] = found.manifest.Tag
	}
	slices.Sort(tags)
	return tags
}

func (c *Catalog) untag(found *entry, unused *garbage) (err error) {
	unnamed := *found.manifest
	unnamed.Naming = Naming{Owner: unnamed.Owner, BranchedFrom: unnamed.BranchedFrom}
	path := filepath.Join(c.directory(unnamed.ID), manifestFile)
	if found.refs > 0 {
		err = fsutil.WriteJSON(path, &unnamed)
	} else if !found.absent {
		err = fsutil.Remove(path) // which also works on a full disk
	}
	if !fsutil.Changed(err) {
		return err
	}
	if found.expiry != nil {
		found.expiry.Stop()
	}
	delete(c.byTag, found.manifest.key())
	c.Events.Publish(event.Removed, c.Summarize(found.manifest))
	found.manifest = &unnamed
	c.collect(found, unused)
	return err
}

// scheduleExpiry needs the lock.
func (c *Catalog) scheduleExpiry(found *entry) {
	if found.manifest.ExpiresAt.IsZero() {
		return
	}
	expire := func(ctx context.Context) {
		_, err := c.delete(ctx, Keep, func() ([]*entry, error) {
			if found.manifest.Tag == "" {
				return nil, nil
			}
			return []*entry{found}, nil
		})
		if err != nil && !errors.Is(err, context.Canceled) {
			slog.Warn("deleting a snapshot whose time is up", "error", err)
			c.mu.Lock()
			defer c.mu.Unlock()
			found.expiry.Reset(time.Minute)
		}
	}
	found.expiry = time.AfterFunc(time.Until(found.manifest.ExpiresAt), func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.inBackground(expire)
	})
}
