// Package layerstore is the part of the storage contract that the built-in backends share: the layers.
package layerstore

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
)

// Store is embedded by a backend, which adds views and disks.
type Store struct {
	storage.UnimplementedStorageServer
	// DisksDir has a directory for each disk, which holds all of it.
	DisksDir string

	dir   string
	locks keyed.Locks
	cache layer.Cache
	// standsAlone remembers, by directory, a check that costs a seek for each extent.
	standsAlone keyed.Table[func() bool]
}

// New returns the store of a data directory's layers.
func New(env plugin.Env) *Store {
	return &Store{DisksDir: filepath.Join(env.DataDir, "disks"), dir: filepath.Join(env.DataDir, "layers")}
}

func (s *Store) List(context.Context, *storage.ListRequest) (*storage.Holdings, error) {
	layers, layersErr := plugin.IDsIn(s.dir)
	disks, disksErr := plugin.IDsIn(s.DisksDir)
	return &storage.Holdings{Layers: layers, Disks: disks}, errors.Join(layersErr, disksErr)
}

func (s *Store) MeasureDisks(_ context.Context, request *storage.MeasureRequest) (*storage.Sizes, error) {
	if err := plugin.CheckID(request.GetIds()...); err != nil {
		return nil, err
	}
	sizes := &storage.Sizes{Bytes: map[string]int64{}}
	for _, id := range request.GetIds() {
		sizes.Bytes[id] = fsutil.Allocated(filepath.Join(s.DisksDir, id))
	}
	return sizes, nil
}

// Open returns the layers of a chain.
func (s *Store) Open(ids []string) (layer.Chain, error) {
	if err := plugin.CheckID(ids...); err != nil {
		return nil, err
	}
	return s.cache.Chain(s.directories(ids)...)
}

func (s *Store) directories(ids []string) []string {
	dirs := make([]string, len(ids))
	for i, id := range ids {
		dirs[i] = filepath.Join(s.dir, id)
	}
	return dirs
}

func (s *Store) AddLayer(_ context.Context, request *storage.AddLayerRequest) (*storage.Done, error) {
	defer s.locks.Acquire(request.GetId())()
	final := filepath.Join(s.dir, request.GetId())
	if fsutil.Exists(final) {
		return &storage.Done{}, fsutil.Sync(s.dir)
	}
	if _, err := layer.Open(request.GetStaged()); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return nil, err
	}
	return &storage.Done{}, fsutil.Commit(request.GetStaged(), final)
}

func (s *Store) PersistLayers(_ context.Context, request *storage.Chain) (*storage.Done, error) {
	for _, id := range request.GetLayers() {
		if err := s.persist(id); err != nil {
			return nil, err
		}
	}
	return &storage.Done{}, nil
}

func (s *Store) persist(id string) error {
	defer s.locks.Acquire(id)()
	chain, err := s.Open([]string{id})
	if err != nil {
		return err
	}
	persisted, err := chain[0].Persist()
	if err == nil {
		s.cache.Put(persisted)
	}
	return err
}

func (s *Store) LocateLayers(_ context.Context, request *storage.Chain) (*storage.Folders, error) {
	if _, err := s.Open(request.GetLayers()); err != nil {
		return nil, err
	}
	return &storage.Folders{Paths: s.directories(request.GetLayers())}, nil
}

func (s *Store) RemoveLayer(_ context.Context, request *storage.Layer) (*storage.Done, error) {
	defer s.locks.Acquire(request.GetId())()
	dir := filepath.Join(s.dir, request.GetId())
	defer s.cache.Forget(dir)
	defer func() { s.standsAlone.Take(dir) }()
	return &storage.Done{}, fsutil.RemovePromptly(dir)
}

// Flats are a backend's files that each hold the whole memory of a chain, named by its top layer.
type Flats interface {
	// Find returns the file if it is at hand, and otherwise "".
	Find(top string) string
	// Make returns the file of a chain.
	Make(top string, chain layer.Chain) (string, error)
}

// View serves ViewMemory. It prefers the nearest ancestor's file with patches
// to a file of the chain's own, since only the same file shares the page cache.
func (s *Store) View(request *storage.ViewMemoryRequest, flats Flats) (*memory.View, error) {
	ids := request.GetChain()
	chain, err := s.Open(ids)
	if err != nil {
		return nil, err
	}
	size, err := chain.Size(layer.Memory)
	if err != nil {
		return nil, err
	}
	view := &memory.View{Size: size, Name: ids[len(ids)-1]}
	if !request.GetFile() {
		view.Pieces = memory.EncodePieces(chain.Pieces(layer.Memory))
		return view, nil
	}
	for depth := len(chain); depth > 0; depth-- {
		file := flats.Find(ids[depth-1])
		if depth == 1 && s.isWhole(chain[0]) {
			file = chain[0].Path(layer.Memory)
		}
		if file == "" {
			continue
		}
		if patches := chain[depth:].Pieces(layer.Memory); layer.TotalOf(patches) <= request.GetMaxPatchBytes() {
			view.File, view.Patches = file, memory.EncodePieces(patches)
			return view, nil
		}
		break // an older ancestor needs still more
	}
	view.File, err = flats.Make(view.GetName(), chain)
	return view, err
}

func (s *Store) isWhole(base *layer.Layer) bool {
	return s.standsAlone.Ensure(base.Dir, sync.OnceValue(func() bool { return base.StandsAlone(layer.Memory) }))()
}
