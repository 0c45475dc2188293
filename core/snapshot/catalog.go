package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/base/reconcile"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/snapshot/transfer"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/event"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/backend"
)

// Options are what a Catalog works with.
type Options struct {
	Dir      string
	Backends *backend.Set
	Images   *image.Store
	// Tenants is charged for the snapshots of tenants.
	Tenants *tenant.Registry
	// Events is told of each tag that comes or goes, with its Summary.
	Events *event.Bus
	// CompactDepth is the longest chain that is left alone. 0 leaves all alone.
	CompactDepth int
	// PatchBytes is the most that may be written over an ancestor's memory, in all the children of one snapshot together.
	PatchBytes int64
	Cache      *transfer.Cache
	Reconciler *reconcile.Reconciler
	// Directory is nil outside a cluster.
	Directory Directory
}

// Catalog is the data directory's snapshots. A snapshot stays while it has a tag
// or a reference, and a layer while a snapshot or a reference names it.
type Catalog struct {
	Options
	Transfers *Transfers
	Copies    *Copies

	layers *layerStore
	ledger *ledger
	// stockKernel is forkd's own, if the data directory had it at the start.
	stockKernel  image.Digest
	beforeDelete atomic.Pointer[func(id string)]
	// background is compaction and expiry, which end with lifetime.
	background sync.WaitGroup
	lifetime   context.Context
	end        context.CancelFunc

	// files has a lock for the files of each snapshot and layer, by id. It comes before mu, which is never held across I/O.
	files      keyed.Locks
	mu         sync.Mutex
	index      *index
	compacting bool
	// lastErasure is closed when all that was queued for erasing is gone.
	lastErasure chan struct{}
}

// Open reads the snapshots. Call Sweep once their references have been recovered.
func Open(options Options) (*Catalog, error) {
	c := &Catalog{Options: options, ledger: &ledger{tenants: options.Tenants, charges: map[string]charge{}, brought: map[image.Digest]bool{}}}
	c.index = &index{
		byID: map[string]*entry{}, byTag: map[string]*entry{}, byStep: map[string]*entry{}, variants: map[string][]*entry{},
		pending: map[string]Summary{}, drafts: map[string]*Draft{}, layerUsers: map[string]int{}, ledger: c.ledger,
	}
	c.Transfers, c.Copies = &Transfers{c}, &Copies{catalog: c}
	if kernel, err := c.Images.Kernel(); err == nil {
		c.stockKernel = kernel.ELF
	}
	found, err := Inspect(options)
	// A damaged manifest stops the daemon, since its layers would otherwise pass for garbage.
	if err := cmp.Or(err, cmp.Or(slices.Collect(maps.Values(found.Unreadable))...)); errors.Is(err, errdefs.Invalid) {
		return nil, fmt.Errorf("%w; `forkd doctor --repair` sets it aside", err)
	} else if err != nil {
		return nil, err
	}
	// A crash in the middle of a replacement leaves two with one tag. The newer keeps it.
	manifests := slices.SortedFunc(maps.Values(found.Manifests), func(a, b *Manifest) int { return b.CreatedAt.Compare(a.CreatedAt) })
	for _, manifest := range manifests {
		if added := c.index.add(manifest); c.index.byTag[manifest.Key()] != nil {
			manifest.Naming = Naming{Owner: manifest.Owner}
		} else if manifest.Tag != "" {
			c.index.byTag[manifest.Key()] = added
		}
	}
	for _, manifest := range slices.Backward(manifests) {
		c.relate(c.index.byID[manifest.ID])
		c.index.inheritRecipe(manifest)
	}
	c.lifetime, c.end = context.WithCancel(tenant.As(context.Background(), tenant.Admin))
	c.layers = &layerStore{client: c.Backends.Storage.Client, lazy: lazyLayersBeside(c.Dir), transfers: c.Cache, lifetime: c.lifetime}
	return c, nil
}

// Close ends the work in the background.
func (c *Catalog) Close() {
	c.mu.Lock()
	c.end()
	c.mu.Unlock()
	c.background.Wait()
	c.AwaitErasures()
	c.layers.lazy.close()
}

// inBackground needs mu.
func (c *Catalog) inBackground(work func(context.Context)) {
	if c.lifetime.Err() == nil {
		c.background.Go(func() { work(c.lifetime) })
	}
}

func (c *Catalog) directory(id string) string { return filepath.Join(c.Dir, id) }
func (c *Catalog) statePath(id string) string { return filepath.Join(c.Dir, id, stateFile) }

func errBeingWritten(tag string) error {
	return errdefs.Conflict.Errorf("snapshot %s is still being written", tag)
}

// Origin returns what count instances of an acquired snapshot start from: all of it, or when cold its disk alone.
func (c *Catalog) Origin(ctx context.Context, manifest *Manifest, cold bool, count int) (vm.Origin, error) {
	origin := vm.Origin{Machine: manifest.Machine, Chain: manifest.Layers}
	if cold {
		return origin, nil
	}
	err := manifest.checkRestorable(c.Platform())
	if err != nil {
		return origin, err
	}
	request := &storage.ViewMemoryRequest{Chain: manifest.MemoryLayers(), File: c.Backends.Memory.Info.GetNeedsFile()}
	if c.Backends.Hypervisor.Info.GetPatches() {
		request.MaxPatchBytes = c.patchBudget(manifest.ID, count)
	}
	origin.State, origin.Explain = c.statePath(manifest.ID), manifest.explain
	if !c.Backends.Memory.Info.GetAwaitsArrival() || request.GetFile() {
		if err := c.layers.lazy.await(ctx, manifest.MemoryLayers()); err != nil {
			return origin, err
		}
	}
	if origin.Memory, err = c.layers.client.ViewMemory(ctx, request); err == nil {
		c.layers.lazy.mark(origin.Memory, manifest.Layers)
	}
	return origin, err
}

// patchBudget is for each of count more children. Each has its own copy of the patches, while any number share a view.
func (c *Catalog) patchBudget(id string, count int) int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	found := c.index.byID[id]
	if found == nil {
		return c.PatchBytes / int64(max(1, count))
	}
	found.restores += int64(count)
	return c.PatchBytes / max(1, found.restores)
}

// OpenChain reads the layers of a snapshot that the caller has a reference to.
func (c *Catalog) OpenChain(ctx context.Context, m *Manifest) (layer.Chain, error) {
	chain, err := c.layers.open(ctx, m.Layers)
	return m.View(chain), err
}

// relate follows index.add. A step stays for as long as something stands on it, and a remake as long as its original.
func (c *Catalog) relate(added *entry) {
	m, x := added.manifest, c.index
	for _, step := range m.steps() {
		x.retain(Ref{Snapshot: step})
	}
	if x.byID[m.VariantOf] != nil && c.isCurrent(m) {
		x.addVariant(added)
	}
	if m.StepKey != "" {
		x.byStep[m.StepKey] = added
	}
	if original := x.byID[m.RemadeFrom]; original != nil && c.IsStale(original.manifest) && c.isCurrent(m) {
		x.remade.Put(m.RemadeFrom, m.ID)
		added.refs++
	}
}
