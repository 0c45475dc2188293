package files

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
)

const sealPrefix = "seal-"

func (b *backend) diskPath(id string) string { return filepath.Join(b.DisksDir, id, "disk") }

func (b *backend) sealPath(seal *storage.Seal) (string, error) {
	return filepath.Join(b.DisksDir, seal.GetId(), sealPrefix+seal.GetSeal()), plugin.CheckID(seal.GetId(), seal.GetSeal())
}

func (b *backend) CreateDisk(_ context.Context, request *storage.CreateDiskRequest) (*storage.Disk, error) {
	defer b.locks.Acquire(request.GetId())()
	disk := b.diskPath(request.GetId())
	err := createOnce(disk, func(path string) error {
		if len(request.GetChain()) == 0 && request.GetTemplate() != "" {
			return layer.Clone(path, request.GetTemplate())
		}
		chain, err := b.Open(request.GetChain())
		if err != nil {
			return err
		}
		return chain.Flatten(layer.Disk, path)
	})
	if err == nil { // or a power cut could leave a file with holes where the copy was
		err = errors.Join(fsutil.Sync(disk), fsutil.Sync(filepath.Dir(disk)), fsutil.Sync(b.DisksDir))
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(filepath.Dir(disk)))
	}
	return &storage.Disk{Path: disk}, nil
}

func (b *backend) SealDisk(_ context.Context, seal *storage.Seal) (*storage.Done, error) {
	sealed, err := b.sealPath(seal)
	if err != nil {
		return nil, err
	}
	defer b.locks.Acquire(seal.GetId())()
	disk := b.diskPath(seal.GetId())
	if !fsutil.Exists(disk) {
		return nil, errdefs.NotFound.Errorf("instance %s has no disk", seal.GetId())
	}
	if err := dropSeals(filepath.Dir(sealed), filepath.Base(sealed)); err != nil {
		return nil, err
	}
	return &storage.Done{}, createOnce(sealed, func(path string) error { return layer.Clone(path, disk) })
}

// ExportSeal gives all of the disk's data, since plain files do not track what was written.
func (b *backend) ExportSeal(_ context.Context, request *storage.ExportSealRequest) (*storage.Exported, error) {
	sealed, err := b.sealPath(request.GetSeal())
	if err != nil {
		return nil, err
	}
	defer b.locks.Acquire(request.GetSeal().GetId())()
	switch {
	case fsutil.Exists(sealed):
		err = os.Rename(sealed, request.GetPath())
	case !fsutil.Exists(request.GetPath()):
		err = errdefs.NotFound.Errorf("instance %s has no seal %s", request.GetSeal().GetId(), request.GetSeal().GetSeal())
	}
	if err != nil {
		return nil, err
	}
	extents, err := layer.FileExtents(request.GetPath())
	return &storage.Exported{Extents: memory.EncodeExtents(extents), Exact: b.reflinks()}, err
}

// RebaseDisk has nothing to do, since every export is whole.
func (*backend) RebaseDisk(context.Context, *storage.RebaseRequest) (*storage.Done, error) {
	return &storage.Done{}, nil
}

// dropSeals removes those that were never exported.
func dropSeals(dir, except string) error {
	names, err := fsutil.Names(dir)
	for _, name := range names {
		if strings.HasPrefix(name, sealPrefix) && name != except {
			err = errors.Join(err, os.Remove(filepath.Join(dir, name)))
		}
	}
	return err
}

func (b *backend) ReleaseDisk(_ context.Context, instance *storage.Instance) (*storage.Done, error) {
	defer b.locks.Acquire(instance.GetId())()
	return &storage.Done{}, fsutil.RemovePromptly(filepath.Join(b.DisksDir, instance.GetId()))
}
