package layers

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/plugins/storage/internal/cowdisk"
	"github.com/forkd/forkd/plugins/storage/internal/fusefs"
)

// disk is an instance's disk, as a file in the mount.
type disk struct {
	*cowdisk.Disk
	// chain is that of its creation, joined. It is empty unless this helper made it from one.
	chain string
	opens atomic.Int64
	// servedBy is the mount for which CreateDisk was called. A VMM that opened an earlier one has lost its files.
	servedBy atomic.Pointer[fusefs.Mount]
	released chan struct{}
}

func (d *disk) Hold() bool {
	d.opens.Add(1)
	return true
}

func (d *disk) Release() { d.opens.Add(-1) }

func (b *backend) anyDiskOpen() bool {
	for _, d := range b.disks.All() {
		if mount := d.servedBy.Load(); d.opens.Load() > 0 && (mount == nil || mount.Served.Err() == nil) {
			return true
		}
	}
	return false
}

func (b *backend) diskDir(id string) string { return filepath.Join(b.DisksDir, id) }

func (b *backend) addDisk(id, chain string, content *cowdisk.Disk) *disk {
	d := &disk{Disk: content, chain: chain, released: make(chan struct{})}
	b.disks.Put(id, d)
	return d
}

// loadDisk needs the instance's lock.
func (b *backend) loadDisk(id string) (*disk, error) {
	if d := b.disks.Get(id); d != nil {
		return d, nil
	}
	if !cowdisk.Exists(b.diskDir(id)) {
		return nil, noDisk(id)
	}
	content, err := cowdisk.Load(b.diskDir(id), b.bases.acquire)
	if err != nil {
		return nil, err
	}
	return b.addDisk(id, "", content), nil
}

func noDisk(id string) error { return errdefs.NotFound.Errorf("instance %s has no disk", id) }

// findDisk does not wait for a call on a disk that is loaded.
func (b *backend) findDisk(id string) (*disk, error) {
	if d := b.disks.Get(id); d != nil {
		return d, nil
	}
	defer b.locks.Acquire(id)()
	return b.loadDisk(id)
}

func (b *backend) CreateDisk(_ context.Context, request *storage.CreateDiskRequest) (*storage.Disk, error) {
	mount, err := b.mounted()
	if err != nil {
		return nil, err
	}
	id := request.GetId()
	defer b.locks.Acquire(id)()
	var d *disk
	if cowdisk.Exists(b.diskDir(id)) {
		d, err = b.loadDisk(id)
	} else {
		d, err = b.createDisk(id, request.GetChain(), request.GetTemplate())
	}
	if err != nil {
		return nil, err
	}
	d.servedBy.Store(mount)
	return &storage.Disk{Path: mount.Path(diskPrefix + id)}, nil
}

func (b *backend) createDisk(id string, chain []string, template string) (*disk, error) {
	if len(chain) > 0 {
		template = ""
	}
	size, err := b.diskSize(chain, template)
	if err := errors.Join(err, b.makeDisksDir()); err != nil {
		return nil, err
	}
	base, err := b.bases.acquire(chain)
	if err != nil {
		return nil, err
	}
	joined := strings.Join(chain, "/")
	if b.spares.Take(joined, b.diskDir(id)) {
		return b.addDisk(id, joined, cowdisk.Reuse(b.diskDir(id), size, base)), nil
	}
	content, err := cowdisk.Create(b.diskDir(id), size, chain, base, template)
	if err != nil {
		return nil, err
	}
	return b.addDisk(id, joined, content), nil
}

func (b *backend) diskSize(ids []string, template string) (int64, error) {
	if template != "" {
		info, err := os.Stat(template)
		if err != nil {
			return 0, err
		}
		return info.Size(), nil
	}
	chain, err := b.Open(ids)
	if err != nil {
		return 0, err
	}
	return chain.Size(layer.Disk)
}

// withDisk runs a call about a seal, under its instance's lock.
func (b *backend) withDisk(seal *storage.Seal, call func(*disk) error) error {
	if err := plugin.CheckID(seal.GetId(), seal.GetSeal()); err != nil {
		return err
	}
	defer b.locks.Acquire(seal.GetId())()
	d, err := b.loadDisk(seal.GetId())
	if err != nil {
		return err
	}
	return call(d)
}

func (b *backend) SealDisk(_ context.Context, seal *storage.Seal) (*storage.Done, error) {
	return &storage.Done{}, b.withDisk(seal, func(d *disk) error { return d.Seal(seal.GetSeal()) })
}

func (b *backend) ExportSeal(_ context.Context, request *storage.ExportSealRequest) (*storage.Exported, error) {
	var extents []layer.Extent
	err := b.withDisk(request.GetSeal(), func(d *disk) (err error) {
		extents, err = d.Export(request.GetSeal().GetSeal(), request.GetPath())
		return err
	})
	return &storage.Exported{Extents: memory.EncodeExtents(extents), Exact: true}, err
}

func (b *backend) RebaseDisk(_ context.Context, request *storage.RebaseRequest) (*storage.Done, error) {
	return &storage.Done{}, b.withDisk(request.GetSeal(), func(d *disk) error {
		size, err := b.diskSize(request.GetChain(), "")
		if err != nil {
			return err
		}
		if size != d.Size() {
			return errdefs.Invalid.Errorf("the chain's disk has %d bytes, and the instance's %d", size, d.Size())
		}
		base, err := b.bases.acquire(request.GetChain())
		if err != nil {
			return err
		}
		return d.Rebase(request.GetSeal().GetSeal(), request.GetChain(), base)
	})
}

func (b *backend) BeginDiscard(_ context.Context, instance *storage.Instance) (*storage.Ranges, error) {
	defer b.locks.Acquire(instance.GetId())()
	d, err := b.loadDisk(instance.GetId())
	if err != nil {
		return nil, err
	}
	return &storage.Ranges{Extents: memory.EncodeExtents(d.BeginDiscard())}, nil
}

func (b *backend) Discard(_ context.Context, request *storage.DiscardRequest) (*storage.Done, error) {
	defer b.locks.Acquire(request.GetId())()
	d, err := b.loadDisk(request.GetId())
	if err != nil {
		return nil, err
	}
	return &storage.Done{}, d.Discard(memory.DecodeExtents(request.GetExtents()))
}

func (b *backend) Wait(ctx context.Context, instance *storage.Instance) (*storage.Lost, error) {
	d := b.disks.Get(instance.GetId())
	if d == nil && !cowdisk.Exists(b.diskDir(instance.GetId())) {
		return nil, noDisk(instance.GetId())
	}
	if d == nil || d.servedBy.Load() == nil {
		return &storage.Lost{Reason: "the storage helper that served its disk has ended"}, nil
	}
	select {
	case <-d.servedBy.Load().Served.Done():
		return &storage.Lost{Reason: "the FUSE mount that served its disk was cut off"}, nil
	case <-d.released:
		return &storage.Lost{Reason: "its disk was released"}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (b *backend) ReleaseDisk(_ context.Context, instance *storage.Instance) (*storage.Done, error) {
	id := instance.GetId()
	defer b.forget(diskPrefix + id)
	defer b.locks.Acquire(id)()
	var err error
	if d := b.disks.Take(id); d != nil {
		close(d.released)
		if err = d.Close(); err == nil && d.chain != "" && d.IsPristine() {
			return &storage.Done{}, b.spares.Keep(d.chain, b.diskDir(id))
		}
	}
	return &storage.Done{}, errors.Join(err, fsutil.RemovePromptly(b.diskDir(id)))
}
