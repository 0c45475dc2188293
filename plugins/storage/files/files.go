// Package files is the storage backend of plain files, for any file system. A
// private disk is a reflink where there are any, and otherwise a sparse copy.
package files

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/fsutil"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/plugins/internal/idlock"
)

type backend struct {
	storage.UnimplementedStorageServer
	layers, disks string
	// flattened holds the memory of chains of several layers, named by the top one.
	flattened string
	locks     idlock.Locks
}

// New returns the backend.
func New(env plugin.Env) storage.StorageServer {
	return &backend{
		layers:    filepath.Join(env.DataDir, "layers"),
		disks:     filepath.Join(env.DataDir, "disks"),
		flattened: env.StateDir,
	}
}

func (b *backend) Probe(context.Context, *storage.ProbeRequest) (*storage.Info, error) {
	var pair [2]int
	for i := range pair {
		file, err := os.CreateTemp(b.flattened, ".probe-")
		if err != nil {
			return nil, err
		}
		defer file.Close()
		if err := os.Remove(file.Name()); err != nil {
			return nil, err
		}
		pair[i] = int(file.Fd())
	}
	return &storage.Info{SharesBlocks: unix.IoctlFileClone(pair[0], pair[1]) == nil}, nil
}

func (b *backend) AddLayer(_ context.Context, request *storage.AddLayerRequest) (*storage.Done, error) {
	defer b.locks.Lock(request.GetId())()
	final := filepath.Join(b.layers, request.GetId())
	if fsutil.Exists(final) {
		return &storage.Done{}, fsutil.Sync(b.layers)
	}
	staged, err := layer.Open(request.GetStaged())
	if err != nil {
		return nil, err
	}
	err = errors.Join(
		fsutil.Sync(staged.Path(layer.Memory)), fsutil.Sync(staged.Path(layer.Disk)),
		fsutil.Sync(filepath.Join(staged.Dir, layer.IndexFile)), os.MkdirAll(b.layers, 0o700))
	if err != nil {
		return nil, err
	}
	return &storage.Done{}, fsutil.Commit(staged.Dir, final)
}

func (b *backend) RemoveLayer(_ context.Context, request *storage.Layer) (*storage.Done, error) {
	defer b.locks.Lock(request.GetId())()
	flat := filepath.Join(b.flattened, request.GetId())
	return &storage.Done{}, errors.Join(os.RemoveAll(flat), os.RemoveAll(flat+partial), os.RemoveAll(filepath.Join(b.layers, request.GetId())))
}

func (b *backend) openChain(ids []string) (layer.Chain, error) {
	if err := plugin.CheckID(ids...); err != nil {
		return nil, err
	}
	chain := make(layer.Chain, len(ids))
	for i, id := range ids {
		var err error
		if chain[i], err = layer.Open(filepath.Join(b.layers, id)); err != nil {
			return nil, err
		}
	}
	return chain, nil
}

func (b *backend) ViewMemory(_ context.Context, request *storage.ViewMemoryRequest) (*memory.View, error) {
	chain, err := b.openChain(request.GetChain())
	if err != nil {
		return nil, err
	}
	view := &memory.View{}
	if view.Size, err = chain.Size(layer.Memory); err != nil {
		return nil, err
	}
	switch {
	case !request.GetFile():
		for _, piece := range chain.Pieces(layer.Memory) {
			view.Pieces = append(view.Pieces, &memory.Piece{Path: piece.Path, Offset: piece.Offset, Length: piece.Length})
		}
	case len(chain) == 1 && chain[0].StandsAlone(layer.Memory):
		view.File = chain[0].Path(layer.Memory)
	default:
		top := request.GetChain()[len(chain)-1]
		defer b.locks.Lock(top)()
		view.File = filepath.Join(b.flattened, top)
		err = createOnce(view.File, func(path string) error {
			if err := chain.Flatten(layer.Memory, path); err != nil {
				return err
			}
			return fsutil.Sync(path)
		})
	}
	return view, err
}

const partial = ".partial"

// createOnce leaves a file that exists alone, and never shows one that is half written.
func createOnce(path string, write func(path string) error) error {
	if fsutil.Exists(path) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if err := write(path + partial); err != nil {
		return err
	}
	return os.Rename(path+partial, path)
}

func (b *backend) List(context.Context, *storage.ListRequest) (*storage.Holdings, error) {
	layers, layersErr := plugin.IDsIn(b.layers)
	disks, disksErr := plugin.IDsIn(b.disks)
	return &storage.Holdings{Layers: layers, Disks: disks}, errors.Join(layersErr, disksErr)
}
