package cowdisk

import (
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
)

const sealSuffix = ".seal-"

// seal is the disk as the base and the overlays numbered below next give it.
type seal struct {
	name string
	next int
}

// Seal fixes the present content under a name, in constant time. A name in use keeps its content.
func (d *Disk) Seal(name string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if slices.ContainsFunc(d.seals, func(s seal) bool { return s.name == name }) {
		return nil
	}
	if err := os.WriteFile(overlayPath(d.dir, d.current+1, sealSuffix+name), nil, 0o600); err != nil {
		return err
	}
	d.current, d.recent = d.current+1, nil
	d.seals = append(d.seals, seal{name, d.current})
	return nil
}

// sealed returns a seal and its overlays, whose data and blocks no longer change.
func (d *Disk) sealed(name string) (seal, []*overlay, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	index := slices.IndexFunc(d.seals, func(s seal) bool { return s.name == name })
	if index < 0 {
		return seal{}, nil, errdefs.NotFound.Errorf("instance %s has no seal %s", filepath.Base(d.dir), name)
	}
	found := d.seals[index]
	return found, slices.DeleteFunc(slices.Clone(d.overlays), func(o *overlay) bool { return o.number >= found.next }), nil
}

// Export gives what a seal has and the base lacks, as a file at path that must not be changed.
// It copies only if an earlier seal was not followed by Rebase.
func (d *Disk) Export(name, path string) ([]layer.Extent, error) {
	_, overlays, err := d.sealed(name)
	if err != nil {
		return nil, err
	}
	// An earlier attempt's file may be a link to an overlay, which writing to it would destroy.
	if err := os.Remove(path); err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	if len(overlays) == 1 && os.Link(overlays[0].data.Name(), path) == nil {
		return overlays[0].live().extents(d.size), nil
	}
	merged := blockSet{}
	err = layer.Create(path, d.size, func(target *os.File) error {
		for _, o := range slices.Backward(overlays) {
			visible := blockSet{}
			for index, word := range o.live() {
				visible[index] = word &^ merged[index]
				merged[index] |= word
			}
			if err := layer.Copy(target, o.data, visible.extents(d.size)...); err != nil {
				return err
			}
		}
		return nil
	})
	return merged.extents(d.size), err
}

// Rebase replaces the base and a seal's overlays with chain, whose content is base.
// The disk owns base, even if this fails.
func (d *Disk) Rebase(name string, chain []string, base Base) error {
	at, covered, err := d.sealed(name)
	if err == nil {
		// What the guest has flushed is about to exist only there.
		err = base.Sync()
	}
	if err == nil {
		err = fsutil.WriteJSON(filepath.Join(d.dir, recordFile), record{Format: format, Size: d.size, Chain: chain, First: at.next})
	}
	if err == nil {
		base, err = d.switchBase(base, at, len(covered))
		for _, o := range covered {
			err = errors.Join(err, o.close())
		}
		err = errors.Join(err, removeFilesBelow(d.dir, at.next))
	}
	return errors.Join(err, base.Close())
}

// switchBase returns the old one.
func (d *Disk) switchBase(base Base, at seal, covered int) (old Base, err error) {
	d.syncMu.Lock()
	defer d.syncMu.Unlock()
	if !d.recordSynced {
		err = fsutil.Sync(filepath.Dir(d.dir))
		d.recordSynced = err == nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	old, d.base = d.base, base
	d.overlays = slices.Clone(d.overlays[covered:])
	d.seals = slices.DeleteFunc(d.seals, func(s seal) bool { return s.next < at.next })
	return old, err
}
