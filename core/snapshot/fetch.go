package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/snapshot/transfer"
	"github.com/forkd/forkd/core/tenant"
)

const maxFetchedLayers = 2048

// source is a snapshot in a store.
type source struct {
	Transfer
	link     transfer.Link
	root     *transfer.Root
	manifest *Manifest
}

// openSource reads a root, or with none the one that the URL names.
func openSource(ctx context.Context, t Transfer, cache *transfer.Cache, root objstore.Object) (from *source, err error) {
	from = &source{Transfer: t}
	if from.link, err = t.open(cache); err == nil && root.Size == 0 {
		root, err = from.link.Store.Resolve(ctx)
	}
	if err != nil {
		return nil, err
	}
	if from.root, err = from.link.Root(ctx, root); err != nil {
		return nil, err
	} else if len(from.root.Layers) > maxFetchedLayers {
		return nil, errdefs.TooLarge.Errorf("a stored snapshot is limited to %d layers", maxFetchedLayers)
	}
	from.manifest, err = parseManifest(from.root.Manifest, "the stored manifest")
	return from, err
}

func (s *source) sizeOf(part layer.Part) int64 {
	if part == layer.Memory {
		return s.manifest.Machine.MemoryMiB << 20
	}
	return s.manifest.Machine.DiskMiB << 20
}

// wanted is a file that the host lacks.
type wanted struct {
	transfer.File
	path  string
	index *transfer.Index
	// later means that it is fetched once its layer is in use.
	later bool
}

// fetching is what a draft takes from a source.
type fetching struct {
	state  *wanted
	blobs  map[image.Digest]*wanted
	layers []map[layer.Part]*wanted
	all    []*wanted
}

// fetch gives the draft the source's device state, blobs and layers, and returns the chain.
func (d *Draft) fetch(ctx context.Context, from *source) (chain []string, err error) {
	c := d.catalog
	defer c.Cache.Trim()
	if chain, err = d.acquireShared(ctx, from); err != nil {
		return nil, err
	}
	f, err := d.plan(ctx, from, len(chain))
	if err != nil {
		return nil, err
	}
	for i, file := range f.all {
		if err := file.fetch(ctx, from.link); err != nil {
			for _, whole := range f.all[:i] {
				if !whole.later {
					from.link.SetAside(ctx, whole.File, whole.path)
				}
			}
			return nil, err
		}
	}
	if err := f.state.checkWhole(ctx, from.link, f.state.SHA256); err != nil {
		return nil, err
	}
	for blob, file := range f.blobs {
		if err := file.checkWhole(ctx, from.link, string(blob[len("sha256:"):])); err != nil {
			return nil, err
		} else if err := d.adoptBlob(file.path, blob); err != nil {
			return nil, err
		}
	}
	for _, parts := range f.layers {
		id, err := d.addFetched(ctx, from, parts)
		if err != nil {
			return nil, err
		}
		chain = append(chain, id)
	}
	return chain, nil
}

// acquireShared returns the longest start of the source's chain that the host has. A layer's id stands
// for all that lies beneath it too, so one from the middle of another chain would not do.
func (d *Draft) acquireShared(ctx context.Context, from *source) (longest []string, err error) {
	c := d.catalog
	var refs []Ref
	c.mu.Lock()
	for _, found := range c.index.byID {
		if m := found.manifest; !found.absent && (m.Owner == tenant.Admin || m.Owner == d.naming.Owner) {
			refs = append(refs, Ref{Layers: m.Layers})
			c.index.useLayers(m.Layers)
		}
	}
	c.mu.Unlock()
	defer c.Release(ctx, refs...)
	same := map[string]bool{}
	for _, ref := range refs {
		for depth, id := range ref.Layers[:min(len(ref.Layers), len(from.root.Layers))] {
			if _, known := same[id]; !known {
				same[id] = c.layers.matches(ctx, id, from, depth)
			}
			if !same[id] {
				break
			} else if depth >= len(longest) {
				longest = ref.Layers[:depth+1]
			}
		}
	}
	c.Retain(Ref{Layers: longest})
	d.layers = append(d.layers, longest...)
	return slices.Clone(longest), context.Cause(ctx)
}

// plan fetches the indexes of what is lacking, and refuses what does not fit the manifest or the disk.
func (d *Draft) plan(ctx context.Context, from *source, shared int) (*fetching, error) {
	c, f := d.catalog, &fetching{blobs: map[image.Digest]*wanted{}}
	want := func(file transfer.File, path string) *wanted {
		f.all = append(f.all, &wanted{File: file, path: path})
		return f.all[len(f.all)-1]
	}
	f.state = want(from.root.State, d.StatePath())
	for i, blob := range from.manifest.blobs() {
		if !c.Images.Has(blob) && f.blobs[blob] == nil {
			f.blobs[blob] = want(from.root.Blobs[blob], filepath.Join(d.LayerDir(), fmt.Sprint("blob-", i)))
		}
	}
	for i, files := range from.root.Layers[shared:] {
		parts := map[layer.Part]*wanted{}
		for _, part := range layer.Parts {
			parts[part] = want(files[part], filepath.Join(d.LayerDir(), fmt.Sprint(i), string(part)))
		}
		parts[layer.Memory].later = from.Lazy && c.Backends.Memory.Info.GetAwaitsArrival()
		f.layers = append(f.layers, parts)
	}
	var err error
	var space int64
	for _, file := range f.all {
		if file.index, err = from.link.Index(ctx, file.File); err != nil {
			return nil, err
		}
		space += file.index.Bytes()
		if file.later = file.later && file.index.Bytes() > 0; !file.later {
			from.link.Progress.Total.Add(file.index.Bytes())
		}
	}
	for _, parts := range f.layers {
		for part, file := range parts {
			if file.index.Size != from.sizeOf(part) {
				return nil, errdefs.Invalid.Errorf("the stored layers do not have the %d MiB of %s that their manifest declares", from.sizeOf(part)>>20, part)
			}
		}
	}
	if free, err := fsutil.FreeSpace(c.Dir); err == nil && space > free {
		return nil, errdefs.DiskFull.Errorf("the snapshot needs %d MiB, and the data directory has %d free", space>>20, free>>20)
	}
	return f, nil
}

func (w *wanted) fetch(ctx context.Context, link transfer.Link) error {
	if err := os.MkdirAll(filepath.Dir(w.path), 0o700); err != nil {
		return err
	} else if w.later {
		return layer.Create(w.path, w.index.Size, func(*os.File) error { return nil })
	}
	return link.FetchFile(ctx, w.File, w.index, w.path)
}

var errNotItsHash = errdefs.Invalid.Errorf("a stored file does not have the hash that its snapshot declares")

func (w *wanted) checkWhole(ctx context.Context, link transfer.Link, expected string) error {
	sum, err := fsutil.HashFile(ctx, w.path)
	return w.check(link, sum, expected, err)
}

func (w *wanted) check(link transfer.Link, sum, expected string, err error) error {
	if err == nil && (sum != expected || sum != w.SHA256) {
		return errNotItsHash
	} else if err == nil {
		link.Remember(w.File, w.index)
	}
	return err
}

func (d *Draft) addFetched(ctx context.Context, from *source, parts map[layer.Part]*wanted) (string, error) {
	memory := parts[layer.Memory]
	contents := map[layer.Part]layer.Content{}
	for part, file := range parts {
		contents[part] = layer.Content{Size: file.index.Size, Extents: file.index.Extents, SHA256: file.SHA256}
	}
	l, err := layer.Declare(filepath.Dir(memory.path), contents)
	for part, file := range parts {
		if err == nil && file.later {
			err = fsutil.Sync(file.path)
		} else if err == nil {
			sum, failure := l.Hash(part)
			err = file.check(from.link, sum, file.SHA256, failure)
		}
	}
	if err != nil {
		return "", err
	}
	id := ident.New("layer")
	if !memory.later {
		return id, d.addLayerAs(ctx, id, l.Dir)
	}
	// On record first, or after a crash its holes would pass for zeros.
	expected := &lazyLayer{Layer: id, From: from.Transfer, File: memory.File, index: memory.index}
	if err := d.catalog.layers.lazy.record(expected); err != nil {
		return "", errors.Join(err, d.catalog.layers.lazy.drop(id))
	}
	return id, cmp.Or(d.addLayerAs(ctx, id, l.Dir), d.catalog.layers.expect(ctx, expected))
}
