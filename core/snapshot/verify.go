package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/storage"
)

// Inspection reads the snapshots of a data directory on which no daemon runs. Unlike a Catalog, it goes on past damage.
type Inspection struct {
	Options
	// Manifests are by id, and so are the errors of those that are Unreadable.
	Manifests  map[string]*Manifest
	Unreadable map[string]error
	// Layers and Blobs have the outcome for each that has been read.
	Layers map[string]error
	Blobs  map[image.Digest]error
}

// Inspect reads the manifests.
func Inspect(options Options) (*Inspection, error) {
	i := &Inspection{options, map[string]*Manifest{}, map[string]error{}, map[string]error{}, map[image.Digest]error{}}
	ids, err := plugin.IDsIn(i.Dir)
	for _, id := range ids {
		if manifest, err := readManifest(filepath.Join(i.Dir, id)); err == nil {
			i.Manifests[id] = manifest
		} else if !errors.Is(err, os.ErrNotExist) { // that is a draft, which the next daemon removes
			i.Unreadable[id] = err
		}
	}
	return i, err
}

// Check reads all that a reference keeps, and returns the first damage.
func (i *Inspection) Check(ctx context.Context, ref Ref) error {
	var errs []error
	if manifest := i.Manifests[ref.Snapshot]; manifest != nil {
		_, err := os.Stat(filepath.Join(i.Dir, manifest.ID, stateFile))
		errs = append(errs, err)
		for _, blob := range manifest.blobs() {
			errs = append(errs, remember(i.Blobs, blob, func() error { return i.Images.Verify(ctx, blob) }))
		}
	} else if ref.Snapshot != "" {
		errs = append(errs, fmt.Errorf("its snapshot %s is missing or unreadable", ref.Snapshot))
	}
	for _, id := range ref.Layers {
		errs = append(errs, remember(i.Layers, id, func() error { return i.checkLayer(ctx, id) }))
	}
	return cmp.Or(errs...)
}

func remember[Key comparable](outcomes map[Key]error, key Key, check func() error) error {
	if _, known := outcomes[key]; !known {
		outcomes[key] = check()
	}
	return outcomes[key]
}

func (i *Inspection) checkLayer(ctx context.Context, id string) error {
	directory, err := i.dirOf(ctx, id)
	if err != nil {
		return err
	}
	l, err := layer.Open(directory)
	if err != nil || !l.Persisted() { // a fork's has no hashes
		return err
	}
	for _, part := range layer.Parts {
		if part == layer.Memory && fsutil.Exists(lazyLayersBeside(i.Dir).recordOf(id)) {
			continue
		}
		if hash, err := l.Hash(part); err != nil {
			return err
		} else if hash != l.Parts[part].SHA256 {
			return fmt.Errorf("the %s of layer %s does not have its hash", part, id)
		}
	}
	return nil
}

func (i *Inspection) dirOf(ctx context.Context, id string) (string, error) {
	directories, err := i.Backends.Storage.Client.LocateLayers(ctx, &storage.Chain{Layers: []string{id}})
	if err != nil {
		return "", err
	}
	return directories.GetPaths()[0], nil
}

// SetAside moves an unreadable snapshot into dir. Since nothing tells which layers were its own, dir also gets
// links to each layer that no Check has met, and that the next daemon would take for garbage.
func (i *Inspection) SetAside(ctx context.Context, id, dir string) error {
	if errors.Is(i.Unreadable[id], errdefs.Unsupported) {
		return errors.New("a newer format is left as it is")
	}
	stored, err := i.Backends.Storage.Client.List(ctx, &storage.ListRequest{})
	if err != nil {
		return err
	}
	for _, orphan := range stored.GetLayers() {
		if _, used := i.Layers[orphan]; used {
			continue
		}
		if directory, err := i.dirOf(ctx, orphan); err == nil { // one that cannot be opened was never finished
			if err := linkAll(directory, filepath.Join(dir, "layers", orphan)); err != nil {
				return err
			}
		}
	}
	blobs, err := i.Images.Stored()
	if err != nil {
		return err
	}
	for _, blob := range blobs {
		if _, used := i.Blobs[blob]; !used {
			if err := link(i.Images.Path(blob), filepath.Join(dir, "blobs")); err != nil {
				return err
			}
		}
	}
	return fsutil.MoveInto(filepath.Join(i.Dir, id), filepath.Join(dir, "snapshots"))
}

func linkAll(from, to string) error {
	names, err := fsutil.Names(from)
	for _, name := range names {
		err = errors.Join(err, link(filepath.Join(from, name), to))
	}
	return err
}

func link(file, dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := os.Link(file, filepath.Join(dir, filepath.Base(file))); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	return fsutil.Sync(dir)
}
