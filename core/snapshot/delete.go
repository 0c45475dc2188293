package snapshot

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/label"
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
	caller := tenant.Caller(ctx)
	if c.forgetFailures(caller, func(failed string) bool { return failed == tag }) {
		return nil
	}
	found, err := c.find(ctx, tag)
	if err != nil {
		return err
	} else if found.manifest.Owner != caller {
		return errdefs.Forbidden.Errorf("snapshot %s is the administrator's, and is shared read-only", tag)
	}
	_, err = c.delete(ctx, descendants, found.manifest)
	return err
}

// forgetFailures drops an owner's chosen tags whose draft has failed, and reports whether there were any.
func (c *Catalog) forgetFailures(owner string, chosen func(tag string) bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	before := len(c.index.pending)
	maps.DeleteFunc(c.index.pending, func(_ string, s Summary) bool { return s.Owner == owner && s.Failure != nil && chosen(s.Tag) })
	return len(c.index.pending) < before
}

// DeleteMatching is Delete for all that have the labels. It returns the tags that it removed.
func (c *Catalog) DeleteMatching(ctx context.Context, labels map[string]string, descendants Descendants) ([]string, error) {
	if len(labels) == 0 {
		return nil, errdefs.Invalid.Errorf("label is required, to say which snapshots to delete")
	}
	c.refresh(ctx, "")
	return c.delete(ctx, descendants, c.matching(tenant.Caller(ctx), labels)...)
}

// DeleteCheckpoints deletes the chosen ones of any owner, and keeps what descends from them.
func (c *Catalog) DeleteCheckpoints(ctx context.Context, chosen func(sandbox, tag string) bool) error {
	return c.untag(ctx, c.manifests(func(m *Manifest) bool { return m.Checkpoint && chosen(m.BranchedFrom, m.Tag) })...)
}

// DiscardCheckpoints deletes those of a sandbox that is gone. Many lose their tags at once, and their files later:
// after a crash they still belong to no sandbox, and are deleted then.
func (c *Catalog) DiscardCheckpoints(ctx context.Context, sandbox string) error {
	all := c.manifests(func(m *Manifest) bool { return m.Checkpoint && m.BranchedFrom == sandbox })
	if len(all) < bulk {
		return c.untag(ctx, all...)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range all {
		if found := c.index.byID[m.ID]; found != nil {
			c.displace(found)
		}
	}
	c.eraseLater(func(ctx context.Context) {
		_ = c.Reconciler.Do(ctx, "deleting a sandbox's checkpoints", func(ctx context.Context) error { return c.untag(ctx, all...) })
	})
	return nil
}

// matching returns an owner's tagged snapshots that have the labels.
func (c *Catalog) matching(owner string, labels map[string]string) []*Manifest {
	return c.manifests(func(m *Manifest) bool { return m.Tag != "" && m.Owner == owner && label.Match(m.Labels, labels) })
}

// descendantsOf returns an owner's other tagged snapshots that have one of these as an ancestor.
// A checkpoint is part of its sandbox, and so is none.
func (c *Catalog) descendantsOf(owner string, ancestors []*Manifest) []*Manifest {
	ids := map[string]bool{}
	for _, ancestor := range ancestors {
		ids[ancestor.ID] = true
	}
	return slices.DeleteFunc(c.matching(owner, nil), func(m *Manifest) bool {
		return m.Checkpoint || ids[m.ID] || !slices.ContainsFunc(m.Ancestors, func(id string) bool { return ids[id] })
	})
}

func (c *Catalog) delete(ctx context.Context, descendants Descendants, chosen ...*Manifest) ([]string, error) {
	if below := c.descendantsOf(tenant.Caller(ctx), chosen); descendants == Cascade {
		chosen = append(below, chosen...)
	} else if descendants == Refuse && len(below) > 0 {
		return nil, errdefs.Conflict.Errorf("%.200s has the descendants %.200s: use cascade to delete them too, or force to keep them",
			strings.Join(tagsOf(chosen), ", "), strings.Join(tagsOf(below), ", "))
	}
	for _, m := range chosen {
		if c.isListed(m.Naming) {
			if err := c.Directory.Withdraw(ctx, m); err != nil {
				return nil, err
			}
		}
	}
	return tagsOf(chosen), c.untag(ctx, chosen...)
}

func tagsOf(manifests []*Manifest) []string {
	tags := make([]string, len(manifests))
	for i, m := range manifests {
		tags[i] = m.Tag
	}
	slices.Sort(tags)
	return tags
}

func (c *Catalog) untag(ctx context.Context, manifests ...*Manifest) error {
	var group errgroup.Group
	if group.SetLimit(1); len(manifests) >= bulk {
		group.SetLimit(64) // so that they share their syncs
		ctx = context.WithValue(ctx, inBulk{}, true)
	}
	var failed atomic.Bool
	for _, m := range manifests {
		group.Go(func() (err error) {
			if !failed.Load() {
				c.releaseUsers(m)
				if err = c.rewrite(ctx, m.ID, (*Manifest).dropName); err != nil {
					failed.Store(true)
				}
			}
			return err
		})
	}
	return group.Wait()
}

func (c *Catalog) releaseUsers(m *Manifest) {
	release := c.beforeDelete.Load()
	if release == nil {
		return
	}
	ids := []string{c.index.localOf(m)}
	c.mu.Lock()
	for _, variant := range c.index.variants[m.ID] {
		ids = append(ids, variant.manifest.ID)
	}
	c.mu.Unlock()
	for _, id := range ids {
		(*release)(id)
	}
}

func (m *Manifest) dropName() { m.Naming = Naming{Owner: m.Owner, BranchedFrom: m.BranchedFrom} }

// rewrite edits a manifest on disk, and then in the index. It calls edit under mu, once for each.
func (c *Catalog) rewrite(ctx context.Context, id string, edit func(*Manifest)) (err error) {
	unlockFiles := c.files.Acquire(id)
	c.mu.Lock()
	defer c.unlock(ctx)
	defer unlockFiles()
	found := c.index.byID[id]
	if found == nil {
		return nil
	}
	written := *found.manifest
	edit(&written)
	absent, wasDeleted, deleting := found.absent, found.deleting, written.Tag == "" && found.refs == 0
	found.deleting, found.refs = wasDeleted || deleting, found.refs+1
	defer c.index.release(Ref{Snapshot: id})
	c.mu.Unlock()
	if path := filepath.Join(c.directory(id), manifestFile); !absent && deleting {
		err = fsutil.Remove(path) // which also works on a full disk
	} else if !absent {
		err = fsutil.WriteJSON(path, &written)
	}
	c.mu.Lock()
	if found.deleting = wasDeleted; !fsutil.Changed(err) {
		return err
	}
	old, changed := found.manifest, *found.manifest // it may have been displaced meanwhile
	edit(&changed)
	found.deleting, found.displaced = deleting, found.displaced && written.Tag != ""
	c.setManifest(found, &changed)
	c.index.useLayers(changed.Layers)
	if err == nil || slices.Equal(old.Layers, changed.Layers) { // otherwise either chain may be on disk, and the next start-up sweeps the other
		c.index.dropLayers(old.Layers)
	}
	return err
}

// setManifest files an entry under its manifest's tag, which it takes from any other in the same step. It needs mu.
func (c *Catalog) setManifest(found *entry, m *Manifest) {
	if old := found.manifest; old.Tag != "" && m.Tag == "" {
		if found.expiry != nil {
			found.expiry.Stop()
		}
		delete(c.index.byTag, old.Key())
		c.Events.Publish(event.Removed, c.Summarize(old))
	}
	found.manifest = m
	other := c.index.byTag[m.Key()]
	if m.Tag == "" || other == found {
		return
	} else if other != nil {
		// Until unlock has rewritten it, both have the tag on disk. After a crash the newer keeps it.
		c.displace(other)
		c.index.unused.displaced = append(c.index.unused.displaced, other.manifest.ID)
	}
	c.index.byTag[m.Key()] = found
	c.scheduleExpiry(found)
	c.Events.Publish(event.Created, c.Summarize(m))
}

// displace takes a snapshot's tag in the index alone. It stays until it has been rewritten. It needs mu.
func (c *Catalog) displace(found *entry) {
	unnamed := *found.manifest
	unnamed.dropName()
	c.setManifest(found, &unnamed)
	found.displaced = true
}

// scheduleExpiry needs mu.
func (c *Catalog) scheduleExpiry(found *entry) {
	m := found.manifest
	if m.ExpiresAt.IsZero() {
		return
	}
	expire := func(ctx context.Context) {
		_, err := c.delete(ctx, Keep, m)
		if err != nil && !errors.Is(err, context.Canceled) {
			slog.Warn("deleting a snapshot whose time is up", "error", err)
			c.mu.Lock()
			defer c.mu.Unlock()
			found.expiry.Reset(time.Minute)
		}
	}
	found.expiry = time.AfterFunc(time.Until(m.ExpiresAt), func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.inBackground(expire)
	})
}
