// Package layers is the storage backend that copies nothing, on any file system. It computes
// memory views and disks from their chains, and serves them over FUSE from a detached helper.
package layers

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/plugins/storage/internal/fusefs"
	"github.com/forkd/forkd/plugins/storage/internal/layerstore"
)

const (
	diskPrefix, viewPrefix = "disk-", "memory-"
	// closeNotice is how long the kernel may take to report the files of a VMM that has ended.
	closeNotice = 100 * time.Millisecond
)

type backend struct {
	*layerstore.Store
	mountDir string
	bases    *bases
	views    *views
	// locks are by instance.
	locks keyed.Locks

	// disks are those that this helper has met.
	disks keyed.Table[*disk]

	// spares are the directories of disks that were never written, by their chains.
	spares *fsutil.Spares[string]

	mountMu sync.Mutex
	mount   *fusefs.Mount
	retired bool
}

// New returns the backend, which must be served with ServeDetached.
func New(env plugin.Env) storage.StorageServer {
	b := &backend{Store: layerstore.New(env), mountDir: filepath.Join(env.StateDir, "mount")}
	b.bases = &bases{open: b.Open, inUse: map[string]*base{}}
	b.views = &views{dir: b.mountDir, grace: viewGrace}
	b.spares = fsutil.NewSpares[string](b.DisksDir, os.RemoveAll)
	if err := b.spares.Sweep(); err != nil {
		slog.Warn("removing an earlier helper's spare directories", "error", err)
	}
	// Paths that an earlier helper gave out work again from here on. Probe reports a failure.
	_, _ = b.mounted()
	return b
}

// mounted returns the mount, and replaces one that has ended.
func (b *backend) mounted() (*fusefs.Mount, error) {
	b.mountMu.Lock()
	defer b.mountMu.Unlock()
	if b.retired {
		return nil, errdefs.Unavailable.Errorf("the storage helper is ending")
	}
	if b.mount != nil && b.mount.Served.Err() == nil {
		return b.mount, nil
	}
	mount, err := fusefs.New(b.mountDir, b.find)
	if err != nil {
		return nil, errdefs.Unsupported.Errorf("it needs FUSE: %w", err)
	}
	b.mount = mount
	return mount, nil
}

// find resolves a name in the mount.
func (b *backend) find(name string) fusefs.File {
	if top, isView := strings.CutPrefix(name, viewPrefix); isView {
		if v := b.views.byTop.Get(top); v != nil {
			return v
		}
	} else if id, isDisk := strings.CutPrefix(name, diskPrefix); isDisk && plugin.CheckID(id) == nil {
		if d, err := b.findDisk(id); err == nil {
			return d
		}
	}
	return nil
}

// forget must be called with no lock held.
func (b *backend) forget(name string) {
	b.mountMu.Lock()
	mount := b.mount
	b.mountMu.Unlock()
	if mount != nil {
		mount.Forget(name)
	}
}

func (b *backend) Probe(context.Context, *storage.ProbeRequest) (*storage.Info, error) {
	if _, err := b.mounted(); err != nil {
		return nil, err
	}
	return &storage.Info{SharesBlocks: true, ServesJails: true}, nil
}

func (b *backend) ViewMemory(_ context.Context, request *storage.ViewMemoryRequest) (*memory.View, error) {
	if _, err := b.mounted(); err != nil {
		return nil, err
	}
	return b.View(request, b.views)
}

func (b *backend) RemoveLayer(ctx context.Context, request *storage.Layer) (*storage.Done, error) {
	done, err := b.Store.RemoveLayer(ctx, request)
	b.bases.synced.Delete(request.GetId())
	b.views.remove(request.GetId())
	b.forget(viewPrefix + request.GetId())
	return done, err
}

// makeDisksDir is durable, so that a disk's flush need not look above that directory.
func (b *backend) makeDisksDir() error {
	if fsutil.Exists(b.DisksDir) {
		return nil
	}
	return errors.Join(os.MkdirAll(b.DisksDir, 0o700), fsutil.Sync(filepath.Dir(b.DisksDir)))
}

// Retire goes by disks alone, since every VMM that maps a view has a disk open too.
func (b *backend) Retire() bool {
	if b.anyDiskOpen() {
		if time.Sleep(closeNotice); b.anyDiskOpen() {
			return false
		}
	}
	b.mountMu.Lock()
	defer b.mountMu.Unlock()
	b.retired = true
	b.spares.Close()
	if err := fusefs.Detach(b.mountDir); err != nil {
		slog.Error("retiring", "error", err)
	}
	return true
}
