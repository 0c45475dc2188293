package enginetest

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
)

const layersDir, disksDir = "layers", "disks"

// disk is a whole copy, but it needs its chain as one that shares blocks would.
type disk struct {
	chain      []string
	seal, lost string
}

// LoseDisk is the death of what serves the VM's disk, whose data stays.
func (vm *VM) LoseDisk(reason string) { vm.host.change(func() { vm.host.disks[vm.ID].lost = reason }) }

type fakeStorage struct {
	storage.UnimplementedStorageServer
	*Host
}

func (f fakeStorage) open(ids []string) (chain layer.Chain, err error) {
	chain = make(layer.Chain, len(ids))
	for i := 0; i < len(ids) && err == nil; i++ {
		chain[i], err = layer.Open(f.path(layersDir, ids[i]))
	}
	return chain, err
}

func (f fakeStorage) find(id string) (*disk, error) {
	if found := f.disks[id]; found != nil {
		return found, nil
	}
	return nil, errdefs.NotFound.Errorf("instance %s has no disk", id)
}

func (f fakeStorage) AddLayer(_ context.Context, request *storage.AddLayerRequest) (*storage.Done, error) {
	final := f.path(layersDir, request.GetId())
	if fsutil.Exists(final) {
		return &storage.Done{}, nil
	} else if _, err := layer.Open(request.GetStaged()); err != nil {
		return nil, err
	}
	return &storage.Done{}, errors.Join(os.MkdirAll(f.path(layersDir), 0o700), os.Rename(request.GetStaged(), final))
}

func (f fakeStorage) PersistLayers(_ context.Context, request *storage.Chain) (*storage.Done, error) {
	chain, err := f.open(request.GetLayers())
	for i := 0; i < len(chain) && err == nil; i++ {
		_, err = chain[i].Persist()
	}
	return &storage.Done{}, err
}

func (f fakeStorage) LocateLayers(_ context.Context, request *storage.Chain) (*storage.Folders, error) {
	chain, err := f.open(request.GetLayers())
	if err != nil {
		return nil, err
	}
	found := &storage.Folders{}
	for _, each := range chain {
		found.Paths = append(found.Paths, each.Dir)
	}
	return found, nil
}

func (f fakeStorage) RemoveLayer(_ context.Context, request *storage.Layer) (*storage.Done, error) {
	dir := f.path(layersDir, request.GetId())
	for id, vm := range f.vms {
		mapped := f.sources[id] != nil && slices.ContainsFunc(f.sources[id].pieces, func(p layer.Piece) bool { return filepath.Dir(p.Path) == dir })
		// A guest that is stopped may be waiting for its end, and reads nothing.
		if vm.alive() && !vm.paused && (mapped || slices.Contains(f.disks[id].chain, request.GetId())) {
			return nil, f.breach("the layer %s was removed while %s ran on it", request.GetId(), id)
		}
	}
	return &storage.Done{}, os.RemoveAll(dir)
}

func (f fakeStorage) ViewMemory(_ context.Context, request *storage.ViewMemoryRequest) (*memory.View, error) {
	ids := request.GetChain()
	chain, err := f.open(ids)
	if err != nil {
		return nil, err
	}
	size, err := chain.Size(layer.Memory)
	if err != nil {
		return nil, err
	}
	return &memory.View{Size: size, Name: ids[len(ids)-1], Pieces: memory.EncodePieces(chain.Pieces(layer.Memory))}, nil
}

func (f fakeStorage) CreateDisk(_ context.Context, request *storage.CreateDiskRequest) (*storage.Disk, error) {
	id := request.GetId()
	path := f.path(disksDir, id)
	if f.disks[id] != nil {
		return &storage.Disk{Path: path}, nil
	}
	chain, err := f.open(request.GetChain())
	if err = errors.Join(err, os.MkdirAll(f.path(disksDir), 0o700)); err == nil && len(chain) > 0 {
		err = chain.Flatten(layer.Disk, path)
	} else if err == nil {
		err = copyTemplate(path, request.GetTemplate())
	}
	if err != nil {
		return nil, err
	}
	f.disks[id] = &disk{chain: request.GetChain()}
	return &storage.Disk{Path: path}, nil
}

// copyTemplate leaves out what mkfs wrote, which no guest reads and every child would copy.
func copyTemplate(path, template string) error {
	info, statErr := os.Stat(template)
	record, err := diskFile(template).Read()
	if err := errors.Join(statErr, err); err != nil {
		return err
	}
	return layer.Create(path, info.Size(), func(*os.File) error { return diskFile(path).Write(record) })
}

func (f fakeStorage) sealPath(id string) string { return f.path(disksDir, id+".seal") }

func (f fakeStorage) SealDisk(_ context.Context, seal *storage.Seal) (*storage.Done, error) {
	d, err := f.find(seal.GetId())
	if err != nil || d.seal == seal.GetSeal() {
		return &storage.Done{}, err
	}
	d.seal = seal.GetSeal()
	return &storage.Done{}, layer.Clone(f.sealPath(seal.GetId()), f.path(disksDir, seal.GetId()))
}

func (f fakeStorage) ExportSeal(_ context.Context, request *storage.ExportSealRequest) (*storage.Exported, error) {
	id := request.GetSeal().GetId()
	if d := f.disks[id]; d == nil || d.seal != request.GetSeal().GetSeal() {
		return nil, errdefs.NotFound.Errorf("instance %s has no seal %s", id, request.GetSeal().GetSeal())
	} else if err := layer.Clone(request.GetPath(), f.sealPath(id)); err != nil {
		return nil, err
	}
	extents, err := layer.FileExtents(request.GetPath())
	return &storage.Exported{Extents: memory.EncodeExtents(extents)}, err
}

func (f fakeStorage) RebaseDisk(_ context.Context, request *storage.RebaseRequest) (*storage.Done, error) {
	d, err := f.find(request.GetSeal().GetId())
	if err == nil {
		d.chain = request.GetChain()
	}
	return &storage.Done{}, err
}

func (f fakeStorage) Wait(ctx context.Context, instance *storage.Instance) (*storage.Lost, error) {
	d, err := f.find(instance.GetId())
	if err != nil {
		return nil, err
	}
	err = f.await(ctx, func() bool { return d.lost != "" })
	return &storage.Lost{Reason: d.lost}, err
}

func (f fakeStorage) ReleaseDisk(_ context.Context, instance *storage.Instance) (*storage.Done, error) {
	id := instance.GetId()
	if f.vms[id].alive() {
		return nil, f.breach("the disk of %s was released before its VMM ended", id)
	}
	delete(f.disks, id)
	return &storage.Done{}, errors.Join(os.RemoveAll(f.path(disksDir, id)), os.RemoveAll(f.sealPath(id)))
}

// MeasureDisks counts all of a disk's data, and so only what its guest has synced.
func (f fakeStorage) MeasureDisks(_ context.Context, request *storage.MeasureRequest) (*storage.Sizes, error) {
	sizes := &storage.Sizes{Bytes: map[string]int64{}}
	for _, id := range request.GetIds() {
		extents, _ := layer.FileExtents(f.path(disksDir, id)) // an unknown id has 0
		sizes.Bytes[id] = layer.Total(extents)
	}
	return sizes, nil
}

func (f fakeStorage) List(context.Context, *storage.ListRequest) (*storage.Holdings, error) {
	layers, err := plugin.IDsIn(f.path(layersDir))
	return &storage.Holdings{Layers: layers, Disks: slices.Sorted(maps.Keys(f.disks))}, err
}
