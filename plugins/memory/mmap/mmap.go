// Package mmap is the memory backend under which every child maps its
// snapshot's one file privately, so that siblings share all that they do not write.
package mmap

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/memory"
)

// maxRemembered bounds the list of warmed files. Warming one again only costs a check.
const maxRemembered = 1024

type backend struct {
	memory.UnimplementedMemoryServer

	instances keyed.Table[struct{}]

	mu     sync.Mutex
	warmed map[string]func() error
}

// New returns the backend.
func New(plugin.Env) memory.MemoryServer {
	return &backend{warmed: map[string]func() error{}}
}

func (*backend) Probe(context.Context, *memory.ProbeRequest) (*memory.Info, error) {
	return &memory.Info{SourceKind: memory.SourceKind_SOURCE_KIND_FILE, NeedsFile: true}, nil
}

func (b *backend) Prepare(_ context.Context, request *memory.PrepareRequest) (*memory.Source, error) {
	view := request.GetView()
	info, err := os.Stat(view.GetFile())
	if errors.Is(err, os.ErrNotExist) {
		return nil, errdefs.NotFound.Errorf("the snapshot's memory is missing: %w", err)
	} else if err != nil {
		return nil, err
	}
	if info.Size() != view.GetSize() {
		return nil, errdefs.Invalid.Errorf("%s has %d bytes, and the guest %d", view.GetFile(), info.Size(), view.GetSize())
	}
	if err := b.warmer(view.GetFile())(); err != nil {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.warmed, view.GetFile())
		return nil, err
	}
	b.instances.Put(request.GetId(), struct{}{})
	return &memory.Source{Kind: memory.SourceKind_SOURCE_KIND_FILE, Path: view.GetFile(), Patches: view.GetPatches()}, nil
}

func (b *backend) warmer(path string) func() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.warmed[path] == nil {
		if len(b.warmed) >= maxRemembered {
			clear(b.warmed)
		}
		b.warmed[path] = sync.OnceValue(func() error { return warm(path) })
	}
	return b.warmed[path]
}

// warm reads the file into the page cache. A page that a guest must wait for
// can become its private copy, and the first reader's cgroup is charged for it.
func warm(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	// A view that is computed on demand would fill the cache with a copy of what its layers hold.
	var system unix.Statfs_t
	if err := unix.Fstatfs(int(file.Fd()), &system); err != nil || system.Type == unix.FUSE_SUPER_MAGIC {
		return err
	}
	return layer.Preload(file)
}

func (b *backend) Release(_ context.Context, instance *memory.Instance) (*memory.Released, error) {
	b.instances.Take(instance.GetId())
	return &memory.Released{}, nil
}

func (b *backend) List(context.Context, *memory.ListRequest) (*memory.Instances, error) {
	return &memory.Instances{Ids: slices.Sorted(maps.Keys(b.instances.All()))}, nil
}
