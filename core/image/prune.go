package image

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
)

// Prune removes the blobs that neither keep nor the current kernel and image
// name, the records that name a removed blob, and what interrupted builds left.
// It does nothing while a build or an import runs. The caller must not let it
// run between obtaining a digest and adding that digest to keep.
func (s *Store) Prune(ctx context.Context, keep []Digest) error {
	return s.prune(ctx, func() []Digest { return slices.Concat(keep, s.current()) })
}

// PruneStock is Prune that also removes the images which were fetched for later.
func (s *Store) PruneStock(ctx context.Context, keep []Digest) error {
	return s.prune(ctx, func() []Digest { return slices.Concat(keep, s.Defaults()) })
}

func (s *Store) prune(ctx context.Context, keep func() []Digest) error {
	return ifUnlocked(s.assets, func() error {
		return ifUnlocked(s.blobs, func() error {
			if err := s.removeBlobsExcept(ctx, keep()); err != nil {
				return err
			}
			return errors.Join(s.removeDanglingRecords(), s.removeLeftovers())
		})
	})
}

func (s *Store) current() []Digest { return append(s.Defaults(), s.stocked()...) }

// Defaults returns the blobs of forkd's own kernel and image, which are always kept.
func (s *Store) Defaults() []Digest {
	kernel, _ := s.Kernel()
	return slices.Concat(s.readRecord(kernelRecord).blobs(), s.readRecord(moduleTreeRecord(kernel)).blobs(), s.readRecord(pythonRecord).blobs())
}

// Discard is Prune for one blob that no snapshot names.
func (s *Store) Discard(blob Digest) error {
	return ifUnlocked(s.assets, func() error {
		if slices.Contains(s.current(), blob) {
			return nil
		}
		return os.RemoveAll(s.Path(blob))
	})
}

// ifUnlocked runs do if it can take the lock, and holds others off meanwhile.
func ifUnlocked(path string, do func() error) error {
	lock, err := fsutil.TryLock(path)
	if errors.Is(err, fsutil.ErrLocked) {
		return nil
	}
	if err != nil {
		return err
	}
	defer lock.Close()
	return do()
}

func (s *Store) removeBlobsExcept(ctx context.Context, keep []Digest) error {
	kept := make(map[Digest]bool, len(keep))
	for _, digest := range keep {
		kept[digest] = true
	}
	stored, err := s.Stored()
	for _, digest := range stored {
		if err = cmp.Or(err, ctx.Err()); err == nil && !kept[digest] {
			err = os.Remove(s.Path(digest))
		}
	}
	return err
}

func (s *Store) removeDanglingRecords() error {
	entries, err := os.ReadDir(s.assets)
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) == ".json" && s.readRecord(entry.Name()).Format == 0 {
			err = errors.Join(err, os.Remove(filepath.Join(s.assets, entry.Name())))
		}
	}
	return err
}

// removeLeftovers needs both of the store's locks.
func (s *Store) removeLeftovers() error {
	return errors.Join(removeStaged(s.blobs), removeStaged(s.assets), s.removeAbandonedWorkspaces())
}
