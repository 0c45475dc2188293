// Package files is the storage backend of plain files, for any file system. A
// private disk is a reflink where there are any, and otherwise a sparse copy.
package files

import (
	"context"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/plugins/storage/internal/layerstore"
)

type backend struct {
	*layerstore.Store
	flats    *flatCache
	reflinks func() bool
	locks    keyed.Locks
}

// New returns the backend.
func New(env plugin.Env) storage.StorageServer {
	return &backend{
		Store:    layerstore.New(env),
		flats:    &flatCache{dir: env.StateDir, limit: maxFlats, grace: flatGrace},
		reflinks: sync.OnceValue(func() bool { return hasReflinks(env.StateDir) }),
	}
}

func (b *backend) Probe(context.Context, *storage.ProbeRequest) (*storage.Info, error) {
	return &storage.Info{SharesBlocks: b.reflinks(), ServesJails: true}, nil
}

func hasReflinks(dir string) bool {
	var pair [2]int
	for i := range pair {
		file, err := os.CreateTemp(dir, ".probe-")
		if err != nil {
			return false
		}
		defer os.Remove(file.Name())
		defer file.Close()
		pair[i] = int(file.Fd())
	}
	return unix.IoctlFileClone(pair[0], pair[1]) == nil
}

func (b *backend) RemoveLayer(ctx context.Context, request *storage.Layer) (*storage.Done, error) {
	if err := b.flats.remove(request.GetId()); err != nil {
		return nil, err
	}
	return b.Store.RemoveLayer(ctx, request)
}

func (b *backend) ViewMemory(_ context.Context, request *storage.ViewMemoryRequest) (*memory.View, error) {
	return b.View(request, b.flats)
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
