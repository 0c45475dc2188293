package cowdisk

import (
	"errors"
	"path/filepath"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
)

// Sync makes all that was written durable, sealed or not. It does nothing if nothing was written since the last.
func (d *Disk) Sync() error {
	d.syncMu.Lock()
	defer d.syncMu.Unlock()
	d.mu.RLock()
	overlays := d.overlays
	d.mu.RUnlock()
	for _, o := range overlays {
		if err := d.syncOverlay(o); err != nil {
			return err
		}
	}
	return nil
}

func (d *Disk) syncOverlay(o *overlay) error {
	d.mu.Lock()
	dirty, grown, entries := o.dirty, o.grown, o.journal.entries
	o.dirty, o.grown = false, false
	d.mu.Unlock()
	if !dirty {
		return nil
	}
	err := d.syncData(o)
	if err == nil && grown {
		d.mu.Lock()
		err = o.journal.append(syncMark, entries)
		d.mu.Unlock()
		if err == nil {
			err = fsutil.WithDescriptor(o.journal.file, unix.Fdatasync)
		}
	}
	if err != nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		o.dirty, o.grown = true, o.grown || grown
	}
	return err
}

// syncData includes all that it takes to find the data again, which creating a disk does not wait for.
func (d *Disk) syncData(o *overlay) error {
	// Side by side, they share the file system's commit.
	var group errgroup.Group
	syncPath := func(path string) { group.Go(func() error { return fsutil.Sync(path) }) }
	if !d.recordSynced {
		group.Go(d.base.Sync)
		syncPath(filepath.Join(d.dir, recordFile))
		syncPath(filepath.Dir(d.dir))
	}
	if o.unlisted || !d.recordSynced {
		syncPath(d.dir)
	}
	if o.syncErr == nil {
		o.syncErr = fsutil.WithDescriptor(o.data, unix.Fdatasync)
	}
	if err := errors.Join(o.syncErr, group.Wait()); err != nil {
		return err
	}
	o.unlisted, d.recordSynced = false, true
	return nil
}
