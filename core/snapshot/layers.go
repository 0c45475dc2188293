package snapshot

import (
	"context"
	"errors"
	"os"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/snapshot/transfer"
)

// layerStore reads the storage backend's layers, including those that are still being fetched.
type layerStore struct {
	client    storage.StorageClient
	cache     layer.Cache
	lazy      *lazyLayers
	transfers *transfer.Cache
	lifetime  context.Context
}

// open reads referenced layers.
func (s *layerStore) open(ctx context.Context, ids []string) (layer.Chain, error) {
	if err := s.lazy.await(ctx, ids); err != nil {
		return nil, err
	}
	return s.openIndexes(ctx, ids)
}

// openIndexes is open for one who reads no memory.
func (s *layerStore) openIndexes(ctx context.Context, ids []string) (layer.Chain, error) {
	directories, err := s.locate(ctx, ids)
	if err != nil {
		return nil, err
	}
	return s.cache.Chain(directories...)
}

func (s *layerStore) locate(ctx context.Context, layers []string) ([]string, error) {
	directories, err := s.client.LocateLayers(ctx, &storage.Chain{Layers: layers})
	return directories.GetPaths(), err
}

// openPersisted is openIndexes for layers that must be durable and have their hashes.
func (s *layerStore) openPersisted(ctx context.Context, ids []string) (layer.Chain, error) {
	if _, err := s.client.PersistLayers(ctx, &storage.Chain{Layers: ids}); err != nil {
		return nil, err
	}
	chain, err := s.openIndexes(ctx, ids)
	for i := 0; err == nil && i < len(chain); i++ {
		if !chain[i].Persisted() {
			chain[i], err = layer.Open(chain[i].Dir)
		}
	}
	return chain, err
}

func (s *layerStore) matches(ctx context.Context, id string, from *source, depth int) bool {
	directories, err := s.locate(ctx, []string{id})
	if err != nil || s.lazy.isStuck(id) {
		return false
	}
	l, err := layer.Open(directories[0])
	if err == nil && l.Persisted() && depth < min(from.manifest.ImageLayers, len(from.root.Layers)-1) { // of which only the disk counts
		disk := l.Parts[layer.Disk]
		return disk.SHA256 == from.root.Layers[depth][layer.Disk].SHA256 && disk.Size <= from.sizeOf(layer.Disk)
	}
	return err == nil && l.Persisted() && !slices.ContainsFunc(layer.Parts, func(part layer.Part) bool {
		return l.Parts[part].SHA256 != from.root.Layers[depth][part].SHA256 || l.Parts[part].Size != from.sizeOf(part)
	})
}

// expect starts to fetch a layer that the storage backend has.
func (s *layerStore) expect(ctx context.Context, a *lazyLayer) error {
	directories, err := s.locate(ctx, []string{a.Layer})
	if err != nil {
		return err
	}
	a.From.Progress = nil
	if a.link, err = a.From.open(s.transfers); err != nil {
		return err
	}
	a.dir, a.filling = directories[0], make(chan struct{}, 1)
	a.life, a.end = context.WithCancel(s.lifetime)
	s.lazy.byLayer.Put(a.Layer, a)
	if err := s.lazy.listen(); err != nil {
		return err
	}
	go s.lazy.fillInTime(a)
	return nil
}

// resumeLazy takes up the lazy layers of the last daemon.
func (s *layerStore) resumeLazy(ctx context.Context) error {
	records, err := s.lazy.recorded()
	for _, a := range records {
		if failure := s.expect(ctx, a); errors.Is(failure, errdefs.NotFound) || errors.Is(failure, os.ErrNotExist) {
			err = errors.Join(err, s.lazy.drop(a.Layer))
		} else {
			err = errors.Join(err, failure)
		}
	}
	return err
}
