package snapshot

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/tenant"
)

// ledger counts snapshots against their tenants' disk quotas. A layer, a snapshot's
// device state or a blob is charged once, however many snapshots stand on it.
type ledger struct {
	tenants *tenant.Registry
	// removals counts the blobs that were dropped, and are still on disk.
	removals sync.WaitGroup

	mu sync.Mutex
	// charges are by the id of a layer or a snapshot, or the digest of a blob in brought.
	charges map[string]charge
	// brought has the blobs that came with a tenant's pack, or with a node's copy.
	brought map[image.Digest]bool
}

type charge struct {
	owner string
	bytes int64
	// heir is the merged layer that stands for this one, and takes over its charge as far as that one is unpaid.
	heir   string
	unpaid int64
}

// Billing says how a draft counts against its owner's disk quota.
type Billing int

const (
	// Charged fails at the quota.
	Charged Billing = iota
	// Exempt may pass the quota, since it takes the place of a VM.
	Exempt
	// Free is charged for elsewhere: on another node, as the original of a remake, or as the layers that it merges.
	Free
)

// charge counts the files at path under an id, in place of an earlier charge.
func (l *ledger) charge(owner string, billing Billing, id, path string) error {
	if owner == tenant.Admin || billing == Free {
		return nil
	}
	bytes := fsutil.Allocated(path)
	if billing == Exempt {
		l.tenants.CountDisk(owner, bytes)
	} else if err := l.tenants.ChargeDisk(owner, bytes); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.forget(id)
	l.charges[id] = charge{owner: owner, bytes: bytes}
	return nil
}

// chargeMerged counts a layer that stands for others. What those are charged covers it too, for as long as they are kept.
func (l *ledger) chargeMerged(owner, id string, size int64, sources []string) {
	if owner == tenant.Admin {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	var covered int64
	for _, source := range sources {
		paid, charged := l.charges[source]
		if _, hasHeir := l.charges[paid.heir]; charged && !hasHeir {
			paid.heir, covered = id, covered+paid.bytes
			l.charges[source] = paid
		}
	}
	unpaid := min(size, covered)
	l.tenants.CountDisk(owner, size-unpaid)
	l.charges[id] = charge{owner: owner, bytes: size - unpaid, unpaid: unpaid}
}

func (l *ledger) refund(id string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.forget(id)
}

func (l *ledger) forget(id string) {
	if paid, ok := l.charges[id]; ok {
		if heir, ok := l.charges[paid.heir]; ok {
			moved := min(paid.bytes, heir.unpaid)
			heir.bytes, heir.unpaid, paid.bytes = heir.bytes+moved, heir.unpaid-moved, paid.bytes-moved
			l.charges[paid.heir] = heir
		}
		l.tenants.CountDisk(paid.owner, -paid.bytes)
		delete(l.charges, id)
	}
}

// countOwn returns how many of a chain's layers are a tenant's. They are the last ones.
func (l *ledger) countOwn(layers []string) (count int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, id := range slices.Backward(layers) {
		if _, charged := l.charges[id]; !charged {
			break
		}
		count++
	}
	return count
}

func (l *ledger) bring(blob image.Digest) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.brought[blob] = true
}

func (l *ledger) broughtOf(blobs []image.Digest) []image.Digest {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(blobs, func(blob image.Digest) bool { return !l.brought[blob] })
}

// dropBrought refunds the blobs that are not in use, and returns them for removal.
func (l *ledger) dropBrought(inUse func(image.Digest) bool) []image.Digest {
	l.mu.Lock()
	defer l.mu.Unlock()
	unused := slices.DeleteFunc(slices.Collect(maps.Keys(l.brought)), inUse)
	for _, blob := range unused {
		delete(l.brought, blob)
		l.forget(string(blob))
		l.removals.Add(1)
	}
	return unused
}

// restoreCharges counts what the last daemon had charged.
func (c *Catalog) restoreCharges(ctx context.Context, manifests []*Manifest) (err error) {
	for _, m := range manifests {
		paths := map[string]string{m.ID: c.statePath(m.ID)}
		for _, blob := range m.Brought {
			c.ledger.bring(blob)
			paths[string(blob)] = c.Images.Path(blob)
		}
		if m.Owner == tenant.Admin {
			continue
		}
		own := m.Layers[len(m.Layers)-m.OwnLayers:]
		directories, failure := c.layers.locate(ctx, own)
		for i, directory := range directories {
			paths[own[i]] = directory
		}
		for id, path := range paths {
			failure = errors.Join(failure, c.ledger.charge(m.Owner, Exempt, id, path))
		}
		err = cmp.Or(err, failure)
	}
	return err
}
