package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/snapshot/objstore"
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
	// PatchBytes is the most that may be written over an ancestor's memory at a spawn.
	PatchBytes int64
	Cache      *transfer.Cache
	// Directory is nil outside a cluster.
	Directory Directory
}

// Catalog is the data directory's snapshots. A snapshot stays while it has a tag
// or a hold, and a layer while a snapshot or a hold names it.
type Catalog struct {
	Options
	layers   layer.Cache
	arrivals *arrivals
	// stockKernel is forkd's own, if the data directory had it at the start.
	stockKernel image.Digest
	// importing has a lock for each id. directories, taken before mu, keeps a copy that is being erased apart from one that comes.
	importing   keyed.Locks
	directories sync.Mutex
	// remade has, by a snapshot's id, the id of its stand-in on this host. It changes only under mu.
	remade sync.Map
	// background is compaction and expiry, which end with lifetime.
	background sync.WaitGroup
	lifetime   context.Context
	end        context.CancelFunc

	mu   sync.Mutex
	byID map[string]*entry
	// byTag and pending are filed by Naming.key.
	byTag map[string]*entry
	// byStep has the newest cached step of each key.
	byStep map[string]*entry
	// pending holds the tags that drafts have reserved, and those whose draft failed with nobody waiting.
	pending    map[string]Summary
	layerUsers map[string]int
	compacting bool
	// charges are by the id of a layer or a snapshot, or the digest of a blob in brought.
	charges map[string]charge
	brought map[image.Digest]bool
	// drafts has the ids of those that are open, of which copying are imports.
	drafts  map[string]bool
	copying int
}

type entry struct {
	// manifest is replaced, never changed.
	manifest *Manifest
	refs     int
	expiry   *time.Timer
	// root is set once it is in a cluster's store. One that is absent is only there, and cannot be held.
	root   objstore.Object
	absent bool
	used   time.Time
}

// Open reads the snapshots. Call Sweep once their holds have been recovered.
func Open(options Options) (*Catalog, error) {
	c := &Catalog{
		Options: options, byID: map[string]*entry{}, byTag: map[string]*entry{}, byStep: map[string]*entry{},
		pending: map[string]Summary{}, layerUsers: map[string]int{}, charges: map[string]charge{}, brought: map[image.Digest]bool{},
		drafts: map[string]bool{}, arrivals: arrivalsBeside(options.Dir),
	}
	if kernel, err := c.Images.Kernel(); err == nil {
		c.stockKernel = kernel.ELF
	}
	ids, err := plugin.IDsIn(c.Dir)
	if err != nil {
		return nil, err
	}
	var manifests []*Manifest
	for _, id := range ids {
		// A damaged manifest stops the daemon, since its layers would otherwise pass for garbage.
		if manifest, err := readManifest(c.directory(id)); err == nil {
			manifests = append(manifests, manifest)
		} else if errors.Is(err, errdefs.Invalid) {
			return nil, fmt.Errorf("%w; `forkd doctor --repair` sets it aside", err)
		} else if !errors.Is(err, os.ErrNotExist) {
			return nil, err
		}
	}
	// A crash in the middle of a replacement leaves two with one tag. The newer keeps it.
	slices.SortFunc(manifests, func(a, b *Manifest) int { return b.CreatedAt.Compare(a.CreatedAt) })
	for _, manifest := range manifests {
		if c.byTag[manifest.key()] != nil {
			manifest.Naming = Naming{Owner: manifest.Owner}
		}
		c.add(manifest)
	}
	for _, manifest := range slices.Backward(manifests) {
		c.addStep(c.byID[manifest.ID])
		c.addRemade(c.byID[manifest.ID])
		c.inheritRecipe(manifest)
	}
	c.lifetime, c.end = context.WithCancel(context.Background())
	return c, nil
}

// Close ends the work in the background.
func (c *Catalog) Close() {
	c.mu.Lock()
	c.end()
	c.mu.Unlock()
	c.background.Wait()
	c.arrivals.close()
}

// inBackground needs the lock.
func (c *Catalog) inBackground(work func(context.Context)) {
	if c.lifetime.Err() == nil {
		c.background.Go(func() { work(c.lifetime) })
	}
}

func (c *Catalog) directory(id string) string     { return filepath.Join(c.Dir, id) }
func (c *Catalog) statePath(id string) string     { return filepath.Join(c.Dir, id, stateFile) }
func (c *Catalog) storage() storage.StorageClient { return c.Backends.Storage.Client }

func (c *Catalog) add(manifest *Manifest) {
	added := &entry{manifest: manifest, used: manifest.CreatedAt}
	c.byID[manifest.ID] = added
	if manifest.Tag != "" {
		c.byTag[manifest.key()] = added
	}
	c.useLayers(manifest.Layers)
}

// addStep follows add. Steps stay for as long as something stands on them.
func (c *Catalog) addStep(added *entry) {
	c.retain(Ref{Snapshot: added.manifest.LastStep})
	if key := added.manifest.StepKey; key != "" {
		c.byStep[key] = added
	}
}

// tagged needs the lock.
func (c *Catalog) tagged(caller, tag string) (*entry, error) {
	if err := label.CheckTag(tag); err != nil {
		return nil, err
	}
	if found := c.visible(caller, tag); found != nil {
		return found, nil
	}
	if pending, ok := c.pending[tenant.Key(caller, tag)]; ok && pending.Failure == nil {
		return nil, errBeingWritten(tag)
	} else if ok {
		return nil, errdefs.NotFound.Errorf("snapshot %s not found: writing it failed: %v", tag, pending.Failure.Error())
	}
	if tag == label.DefaultTag {
		return nil, errdefs.NotFound.Errorf("snapshot %s not found: `forkd setup` on the daemon's host prepares it", tag)
	}
	return nil, errdefs.NotFound.Errorf("snapshot %s not found", tag)
}

func errBeingWritten(tag string) error {
	return errdefs.Conflict.Errorf("snapshot %s is still being written", tag)
}

// Origin returns what instances of a held snapshot start from: all of it, or when cold its disk alone.
func (c *Catalog) Origin(ctx context.Context, manifest *Manifest, cold bool) (vm.Origin, error) {
	origin := vm.Origin{Machine: manifest.Machine, Chain: manifest.Layers}
	if cold {
		return origin, nil
	}
	err := manifest.checkRestorable(platformOf(c.Backends))
	if err != nil {
		return origin, err
	}
	request := &storage.ViewMemoryRequest{Chain: manifest.MemoryLayers(), File: c.Backends.Memory.Info.GetNeedsFile()}
	if c.Backends.Hypervisor.Info.GetPatches() {
		request.MaxPatchBytes = c.PatchBytes
	}
	origin.State, origin.Explain = c.statePath(manifest.ID), manifest.explain
	if !c.Backends.Memory.Info.GetAwaitsArrival() || request.GetFile() {
		if err := c.arrivals.await(ctx, manifest.Layers); err != nil {
			return origin, err
		}
	}
	if origin.Memory, err = c.storage().ViewMemory(ctx, request); err == nil {
		c.arrivals.mark(origin.Memory, manifest.Layers)
	}
	return origin, err
}

// openChain reads held layers.
func (c *Catalog) openChain(ctx context.Context, ids []string) (layer.Chain, error) {
	if err := c.arrivals.await(ctx, ids); err != nil {
		return nil, err
	}
	return c.openIndexes(ctx, ids)
}

// openIndexes is openChain for one who reads no memory.
func (c *Catalog) openIndexes(ctx context.Context, ids []string) (layer.Chain, error) {
	directories, err := c.locate(ctx, ids)
	if err != nil {
		return nil, err
	}
	return c.layers.Chain(directories...)
}

func (c *Catalog) locate(ctx context.Context, layers []string) ([]string, error) {
	directories, err := c.storage().LocateLayers(ctx, &storage.Chain{Layers: layers})
	return directories.GetPaths(), err
}

// openPersisted is openIndexes for layers that must be durable and have their hashes.
func (c *Catalog) openPersisted(ctx context.Context, ids []string) (layer.Chain, error) {
	if _, err := c.storage().PersistLayers(ctx, &storage.Chain{Layers: ids}); err != nil {
		return nil, err
	}
	chain, err := c.openIndexes(ctx, ids)
	for i := 0; err == nil && i < len(chain); i++ {
		if !chain[i].Persisted() {
			chain[i], err = layer.Open(chain[i].Dir)
		}
	}
	return chain, err
}
