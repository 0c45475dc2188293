package snapshot

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/forkd/forkd/core/plugin/storage"
)

// bulk is the number of snapshots from which on a deletion returns before their data is erased.
const bulk = 16

// inBulk is the key of a context's value that marks such a deletion.
type inBulk struct{}

// unlock lets go of mu, and then brings the disk in line with the index. What fails is retried.
func (c *Catalog) unlock(ctx context.Context) {
	unused := c.index.unused
	c.index.unused = garbage{}
	c.mu.Unlock()
	for _, blob := range unused.blobs {
		// A retry could remove it under a later draft, so it is left to the next Sweep.
		if err := c.Images.Discard(blob); err != nil {
			slog.Warn("removing what a pack had brought", "blob", blob, "error", err)
		}
		c.ledger.removals.Done()
	}
	for _, id := range unused.displaced {
		_ = c.Reconciler.Do(ctx, "untagging a replaced snapshot", func(ctx context.Context) error { return c.rewrite(ctx, id, func(*Manifest) {}) })
	}
	erase := func(ctx context.Context) {
		_ = c.Reconciler.Do(ctx, "removing a snapshot's data", func(ctx context.Context) error { return c.erase(ctx, unused) })
	}
	if ctx.Value(inBulk{}) == nil || len(unused.snapshots)+len(unused.layers) == 0 || c.eraseManifests(unused.snapshots) != nil {
		erase(ctx)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.eraseLater(erase)
}

// eraseLater queues work whose loss in a crash the next start makes up for. It needs mu.
func (c *Catalog) eraseLater(work func(context.Context)) {
	before, done := c.lastErasure, make(chan struct{})
	c.lastErasure = done
	go func() {
		defer close(done)
		if before != nil {
			<-before
		}
		work(context.WithoutCancel(c.lifetime))
	}()
}

// AwaitErasures waits until no erasing is left to do in the background.
func (c *Catalog) AwaitErasures() {
	for awaited := (chan struct{})(nil); ; <-awaited {
		c.mu.Lock()
		last := c.lastErasure
		c.mu.Unlock()
		if last == awaited {
			return
		}
		awaited = last
	}
}

func (c *Catalog) eraseManifests(ids []string) error {
	for _, id := range ids {
		if err := c.ifUnused(id, func() error { return os.RemoveAll(filepath.Join(c.directory(id), manifestFile)) }); err != nil {
			return err
		}
	}
	return nil
}

// erase removes manifests first, so that a crash never leaves one without its data.
func (c *Catalog) erase(ctx context.Context, unused garbage) (err error) {
	if err := c.eraseManifests(unused.snapshots); err != nil {
		return err
	}
	for _, id := range unused.snapshots {
		err = errors.Join(err, c.ifUnused(id, func() error { return os.RemoveAll(c.directory(id)) }))
	}
	for _, id := range unused.layers {
		err = errors.Join(err, c.ifUnused(id, func() error {
			if _, err := c.layers.client.RemoveLayer(ctx, &storage.Layer{Id: id}); err != nil {
				return err
			}
			return c.layers.lazy.drop(id)
		}))
	}
	return err
}

// ifUnused spares a snapshot or a layer that has been added again since it became garbage.
func (c *Catalog) ifUnused(id string, remove func() error) error {
	defer c.files.Acquire(id)()
	c.mu.Lock()
	used := c.index.isHere(id) || c.index.layerUsers[id] > 0
	c.mu.Unlock()
	if used {
		return nil
	}
	return remove()
}
