package snapshot

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/vm"
)

// A machine of another size shares a snapshot's layers for their disk alone: they all count among its ImageLayers.

// maxVariants bounds the sizes that are kept of one snapshot, since any tenant can ask for another.
const maxVariants = 8

// Size is a machine's. A field that is 0 stays as it is.
type Size struct {
	VCPUs              int   `json:",omitempty"`
	MemoryMiB, DiskMiB int64 `json:",omitempty"`
}

// Of returns the machine at this size.
func (s Size) Of(machine vm.Machine) (vm.Machine, error) {
	if s.DiskMiB != 0 && s.DiskMiB < machine.DiskMiB {
		return machine, errdefs.Invalid.Errorf("disk_mib is %d, and the snapshot's disk cannot shrink from %d", s.DiskMiB, machine.DiskMiB)
	}
	resized := machine
	resized.VCPUs, resized.MemoryMiB, resized.DiskMiB = cmp.Or(s.VCPUs, machine.VCPUs), cmp.Or(s.MemoryMiB, machine.MemoryMiB), cmp.Or(s.DiskMiB, machine.DiskMiB)
	return resized, CheckShape(resized, max(host.TotalMemory()>>20, machine.MemoryMiB))
}

func sizeOf(machine vm.Machine) Size { return Size{machine.VCPUs, machine.MemoryMiB, machine.DiskMiB} }

// ErrFixedSize is for memory that is asked to change its size.
var ErrFixedSize = errdefs.Invalid.Errorf("a branch or a running sandbox cannot change vcpus, memory_mib or disk_mib and keep its memory: add `cold` to boot its disk at the new size")

// DiskOf returns, acquired, a snapshot of another's disk alone, to be booted as the given machine. The source's disk must have been flushed.
func (c *Catalog) DiskOf(ctx context.Context, source *Manifest, machine vm.Machine) (*Manifest, error) {
	d, err := c.NewDraft(ctx, Naming{}, Exempt)
	if err != nil {
		return nil, err
	}
	defer d.Close(ctx, nil)
	manifest := source.rootCopy()
	manifest.Machine, manifest.Layers, manifest.Remakeable = machine, slices.Clip(source.Layers), false
	if machine.DiskMiB != source.Machine.DiskMiB {
		id, err := d.addEmptyLayer(ctx, machine)
		if err != nil {
			return nil, err
		}
		manifest.Layers = append(manifest.Layers, id)
	}
	manifest.ImageLayers = len(manifest.Layers)
	if err := os.WriteFile(d.StatePath(), nil, 0o600); err != nil {
		return nil, err
	}
	return d.Commit(ctx, manifest, true)
}

func (d *Draft) addEmptyLayer(ctx context.Context, machine vm.Machine) (string, error) {
	empty, blank := &layer.Layer{Dir: d.LayerDir()}, func(*os.File) error { return nil }
	err := errors.Join(layer.Create(empty.Path(layer.Memory), machine.MemoryMiB<<20, blank), layer.Create(empty.Path(layer.Disk), machine.DiskMiB<<20, blank))
	if err == nil {
		_, err = layer.Finish(empty.Dir, nil, nil)
	}
	if err != nil {
		return "", err
	}
	return d.AddLayer(ctx, empty.Dir)
}

var hashOfNothing = fmt.Sprintf("%x", sha256.Sum256(nil))

// View returns the snapshot's opened layers as it sees them: all of its own size, and with no memory in its ImageLayers.
func (m *Manifest) View(chain layer.Chain) layer.Chain {
	chain = slices.Clone(chain)
	for i, shared := range chain[:min(m.ImageLayers, len(chain))] {
		disk, seen := shared.Parts[layer.Disk], *shared
		disk.Size = m.Machine.DiskMiB << 20
		seen.Parts = map[layer.Part]layer.Content{layer.Disk: disk, layer.Memory: {Size: m.Machine.MemoryMiB << 20, SHA256: hashOfNothing}}
		chain[i] = &seen
	}
	return chain
}

// AcquireVariant returns, acquired, the remake of an acquired snapshot at a machine's size, or nil if there is none yet.
func (c *Catalog) AcquireVariant(source *Manifest, machine vm.Machine) *Manifest {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, variant := range c.index.variants[source.ID] {
		if sizeOf(variant.manifest.Machine) == sizeOf(machine) {
			return c.index.acquire(variant)
		}
	}
	return nil
}

// addVariant keeps one for as long as its original, or until it is the least recently used of too many.
func (x *index) addVariant(added *entry) {
	original := added.manifest.VariantOf
	kept := x.variants[original]
	if added.refs++; len(kept) >= maxVariants {
		oldest := slices.MinFunc(kept, func(a, b *entry) int { return a.used.Compare(b.used) })
		kept = slices.DeleteFunc(kept, func(each *entry) bool { return each == oldest })
		x.release(Ref{Snapshot: oldest.manifest.ID})
	}
	x.variants[original] = append(kept, added)
}

func (x *index) dropVariants(original string) {
	variants := x.variants[original]
	delete(x.variants, original)
	for _, variant := range variants {
		x.release(Ref{Snapshot: variant.manifest.ID})
	}
}
