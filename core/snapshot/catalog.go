package snapshot

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/backend"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/fsutil"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/instance"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/storage"
)

// Catalog is the data folder's snapshots. A snapshot stays while it has a tag or a holder.
type Catalog struct {
	dir      string
	backends *backend.Set
	images   *image.Store

	mu    sync.Mutex
	byID  map[string]*entry
	byTag map[string]*entry
	// writing holds the tags that drafts have reserved, and since when.
	writing map[string]time.Time
	// layerUsers counts the snapshots that name each layer.
	layerUsers map[string]int
}

type entry struct {
	// manifest is replaced, never changed.
	manifest *Manifest
	holders  int
}

// Open reads the snapshots in dir. Call Sweep once their holders have been recovered.
func Open(dir string, backends *backend.Set, images *image.Store) (*Catalog, error) {
	c := &Catalog{
		dir: dir, backends: backends, images: images,
		byID: map[string]*entry{}, byTag: map[string]*entry{}, writing: map[string]time.Time{}, layerUsers: map[string]int{},
	}
	ids, err := plugin.IDsIn(dir)
	if err != nil {
		return nil, err
	}
	for _, id := range ids {
		// A damaged manifest stops the daemon, since its layers would otherwise pass for garbage.
		if manifest, err := readManifest(c.folder(id)); err == nil {
			c.add(manifest)
		} else if !errors.Is(err, os.ErrNotExist) {
			return nil, err
		}
	}
	return c, nil
}

func (c *Catalog) folder(id string) string { return filepath.Join(c.dir, id) }

func (c *Catalog) add(manifest *Manifest) {
	added := &entry{manifest: manifest}
	c.byID[manifest.ID] = added
	if manifest.Tag != "" {
		c.byTag[manifest.Tag] = added
	}
	for _, id := range manifest.Layers {
		c.layerUsers[id]++
	}
}

// tagged needs the lock.
func (c *Catalog) tagged(tag string) (*entry, error) {
	if err := CheckTag(tag); err != nil {
		return nil, err
	}
	if found := c.byTag[tag]; found != nil {
		return found, nil
	}
	if _, reserved := c.writing[tag]; reserved {
		return nil, errdefs.Conflict.Errorf("snapshot %s is still being written", tag)
	}
	if tag == DefaultTag {
		return nil, errdefs.NotFound.Errorf("snapshot %s not found: `forkd setup` on the daemon's host prepares it", tag)
	}
	return nil, errdefs.NotFound.Errorf("snapshot %s not found", tag)
}

// Hold keeps the tagged snapshot until Release, even if its tag is deleted.
func (c *Catalog) Hold(tag string) (*Manifest, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	found, err := c.tagged(tag)
	if err != nil {
		return nil, err
	}
	found.holders++
	return found.manifest, nil
}

// HoldID is Hold for a snapshot's id.
func (c *Catalog) HoldID(id string) (*Manifest, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	found := c.byID[id]
	if found == nil {
		return nil, errdefs.NotFound.Errorf("snapshot %s not found", id)
	}
	found.holders++
	return found.manifest, nil
}

// Release ends one hold.
func (c *Catalog) Release(ctx context.Context, id string) {
	c.mu.Lock()
	if found := c.byID[id]; found != nil {
		found.holders--
	}
	c.mu.Unlock()
	c.collect(ctx, id)
}

// Delete removes a tag. The snapshot's data goes with its last holder.
func (c *Catalog) Delete(ctx context.Context, tag string) error {
	id, err := c.untag(tag)
	if err == nil {
		c.collect(ctx, id)
	}
	return err
}

func (c *Catalog) untag(tag string) (id string, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	found, err := c.tagged(tag)
	if err != nil {
		return "", err
	}
	unnamed := *found.manifest
	unnamed.Tag = ""
	path := filepath.Join(c.folder(unnamed.ID), manifestFile)
	if found.holders > 0 {
		err = fsutil.WriteJSON(path, &unnamed)
	} else if err = os.Remove(path); err == nil { // which also works on a full disk
		err = fsutil.Sync(filepath.Dir(path))
	}
	if err != nil {
		return "", err
	}
	found.manifest = &unnamed
	delete(c.byTag, tag)
	return unnamed.ID, nil
}

// Origin returns what instances of a held snapshot start from: all of it, or when cold its disk alone.
func (c *Catalog) Origin(ctx context.Context, manifest *Manifest, cold bool) (instance.Origin, error) {
	origin := instance.Origin{Machine: manifest.Machine, Chain: manifest.Layers}
	if cold {
		return origin, nil
	}
	err := manifest.checkRestorable(platformOf(c.backends))
	if err != nil {
		return origin, err
	}
	origin.State = filepath.Join(c.folder(manifest.ID), stateFile)
	origin.Memory, err = c.backends.Storage.Client.ViewMemory(ctx,
		&storage.ViewMemoryRequest{Chain: manifest.Layers, File: c.backends.Memory.Info.GetNeedsFile()})
	return origin, err
}

// Summary is a snapshot as users see it.
type Summary struct {
	Tag       string
	CreatedAt time.Time
	// Manifest is nil while the snapshot is being written.
	Manifest *Manifest
	Dir      string
	// Unusable says why it cannot be restored on this host.
	Unusable error
}

func (c *Catalog) summarize(manifest *Manifest) Summary {
	return Summary{
		Tag: manifest.Tag, CreatedAt: manifest.CreatedAt, Manifest: manifest,
		Dir: c.folder(manifest.ID), Unusable: manifest.checkRestorable(platformOf(c.backends)),
	}
}

// List returns the snapshots by tag, with those being written last.
func (c *Catalog) List() []Summary {
	c.mu.Lock()
	defer c.mu.Unlock()
	var ready, writing []Summary
	for _, found := range c.byTag {
		ready = append(ready, c.summarize(found.manifest))
	}
	for tag, since := range c.writing {
		writing = append(writing, Summary{Tag: tag, CreatedAt: since})
	}
	byTag := func(a, b Summary) int { return cmp.Compare(a.Tag, b.Tag) }
	slices.SortFunc(ready, byTag)
	slices.SortFunc(writing, byTag)
	return append(ready, writing...)
}
