// Package uffd is the memory backend that serves a VMM's page faults straight
// from a snapshot's layers. It needs no flat file, and every page that it
// copies is private to the child. Serve it with ServeDetached.
package uffd

import (
	"cmp"
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/memory"
)

// defaultRecordFor is how long a view's first child is watched for its working set.
const defaultRecordFor = "3s"

type backend struct {
	memory.UnimplementedMemoryServer
	socketDir   string
	workingSets *workingSets
	badSetting  error

	mu      sync.Mutex
	views   views
	sources map[string]*source
}

// New returns the backend.
func New(env plugin.Env) memory.MemoryServer {
	b := &backend{socketDir: filepath.Join(env.StateDir, "sockets"), views: views{}, sources: map[string]*source{}}
	setting := cmp.Or(env.Settings["record_for"], defaultRecordFor)
	recordFor, err := time.ParseDuration(setting)
	if err != nil || recordFor < 0 {
		b.badSetting = errdefs.Invalid.Errorf("the setting memory.uffd.record_for is %q: give a time such as 3s, or 0 for no working sets", setting)
	}
	b.workingSets = openWorkingSets(filepath.Join(env.StateDir, "working-sets"), recordFor)
	_ = os.RemoveAll(b.socketDir) // a dead helper's
	return b
}

func (b *backend) Probe(context.Context, *memory.ProbeRequest) (*memory.Info, error) {
	if err := cmp.Or(b.badSetting, checkAccess()); err != nil {
		return nil, err
	}
	return &memory.Info{SourceKind: memory.SourceKind_SOURCE_KIND_FAULT_HANDLER, AwaitsArrival: true}, nil
}

func (b *backend) Prepare(_ context.Context, request *memory.PrepareRequest) (*memory.Source, error) {
	id := request.GetId()
	path := filepath.Join(b.socketDir, id)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.sources[id] == nil {
		view, err := b.views.acquire(request.GetView())
		if err != nil {
			return nil, err
		}
		source, err := openSource(path, view, b.workingSets)
		if err != nil {
			b.views.release(view)
			return nil, err
		}
		b.sources[id] = source
	}
	return &memory.Source{Kind: memory.SourceKind_SOURCE_KIND_FAULT_HANDLER, Path: path}, nil
}

func (b *backend) Wait(ctx context.Context, instance *memory.Instance) (*memory.Lost, error) {
	source := b.source(instance.GetId())
	if source == nil {
		return &memory.Lost{Reason: "the helper that serves its memory has ended"}, nil
	}
	select {
	case <-source.served.Done():
		return &memory.Lost{Reason: context.Cause(source.served).Error()}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (b *backend) source(id string) *source {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.sources[id]
}

func (b *backend) Release(_ context.Context, instance *memory.Instance) (*memory.Released, error) {
	source := b.source(instance.GetId())
	if source == nil {
		return &memory.Released{}, nil
	}
	source.stop() // outside the lock: it may wait for a slow read
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.sources[instance.GetId()] == source {
		delete(b.sources, instance.GetId())
		b.views.release(source.view)
		_ = os.Remove(source.path)
	}
	return &memory.Released{}, nil
}

func (b *backend) List(context.Context, *memory.ListRequest) (*memory.Instances, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return &memory.Instances{Ids: slices.Sorted(maps.Keys(b.sources))}, nil
}

func (b *backend) Retire() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.sources) > 0 {
		return false
	}
	_ = os.RemoveAll(b.socketDir)
	b.workingSets.tidy()
	return true
}
