package snapshot

import (
	"cmp"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/build/template"
	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/tenant"
)

// index is what the catalog knows of its snapshots. It does no I/O, and each method needs the catalog's mu.
type index struct {
	byID map[string]*entry
	// byTag and pending are filed by Naming.Key.
	byTag map[string]*entry
	// byStep has the newest cached step of each key.
	byStep map[string]*entry
	// pending has the tags that drafts have reserved, and those whose draft failed with nobody waiting.
	pending    map[string]Summary
	drafts     map[string]*Draft
	layerUsers map[string]int
	// remade has, by a snapshot's id, the id of its stand-in on this host. It may be read without mu.
	remade keyed.Table[string]
	// variants has, by a snapshot's id, its remakes at other sizes.
	variants map[string][]*entry
	ledger   *ledger
	unused   garbage
}

type entry struct {
	// manifest is replaced, never changed.
	manifest *Manifest
	refs     int
	expiry   *time.Timer
	// root is set once it is in a cluster's store. One that is absent is only there, and cannot be acquired.
	root   objstore.Object
	absent bool
	// deleting means that its manifest is being removed, or is gone, so it cannot be acquired either.
	// displaced means that the manifest on disk still has a tag which it has lost.
	deleting, displaced bool
	used                time.Time
	// restores counts the VMs that were started from it.
	restores int64
}

// garbage is found under mu, and dealt with by Catalog.unlock.
type garbage struct {
	displaced, snapshots, layers []string
	blobs                        []image.Digest
}

func (x *index) add(manifest *Manifest) *entry {
	x.byID[manifest.ID] = &entry{manifest: manifest, used: manifest.CreatedAt}
	x.useLayers(manifest.Layers)
	return x.byID[manifest.ID]
}

func (x *index) isHere(id string) bool { return x.byID[id] != nil && !x.byID[id].absent }

func (x *index) tagged(caller, tag string) (*entry, error) {
	if err := label.CheckTag(tag); err != nil {
		return nil, err
	}
	if found := x.visible(caller, tag); found != nil && !found.deleting {
		return found, nil
	}
	if pending, ok := x.pending[tenant.Key(caller, tag)]; ok && pending.Failure == nil {
		return nil, errBeingWritten(tag)
	} else if ok {
		return nil, errdefs.NotFound.Errorf("snapshot %s not found: writing it failed: %v", tag, pending.Failure.Error())
	}
	if tag == label.DefaultTag {
		return nil, errdefs.NotFound.Errorf("snapshot %s not found: `forkd setup` on the daemon's host prepares it", tag)
	}
	return nil, errdefs.NotFound.Errorf("snapshot %s not found%s", tag, x.suggestTag(caller, tag))
}

// suggestTag names a tag that the caller can use and may have meant.
func (x *index) suggestTag(caller, tag string) string {
	known := append(template.ShippedNames(), label.DefaultTag)
	for _, each := range x.byTag {
		if name := each.manifest.Tag; !each.manifest.Checkpoint && x.visible(caller, name) == each && !each.deleting {
			known = append(known, name)
		}
	}
	return document.Suggest(tag, known)
}

// visible returns what a tag means to a caller: its own snapshot, or else a shared one.
func (x *index) visible(caller, tag string) *entry {
	if own := x.byTag[tenant.Key(caller, tag)]; own != nil {
		return own
	}
	if other := x.byTag[tenant.Key(tenant.Admin, tag)]; other != nil && other.manifest.IsShared() {
		return other
	}
	return nil
}

func (x *index) relatives(caller string, manifest *Manifest) (ancestors, dependents []string) {
	ancestors, dependents = []string{}, []string{}
	for _, id := range x.stillTagged(manifest.Ancestors) {
		if ancestor := x.byID[id].manifest; ancestor.VisibleTo(caller) {
			ancestors = append(ancestors, ancestor.Tag)
		}
	}
	for _, other := range x.byTag {
		if above := x.stillTagged(other.manifest.Ancestors); len(above) > 0 && above[len(above)-1] == manifest.ID && other.manifest.VisibleTo(caller) {
			dependents = append(dependents, other.manifest.Tag)
		}
	}
	slices.Sort(dependents)
	return ancestors, dependents
}

func (x *index) stillTagged(ids []string) []string {
	return slices.DeleteFunc(slices.Clone(ids), func(id string) bool { return x.byID[id] == nil || x.byID[id].manifest.Tag == "" })
}

func (x *index) acquire(found *entry) *Manifest {
	found.used = time.Now()
	x.retain(found.manifest.Ref())
	return found.manifest
}

func (x *index) retain(ref Ref) {
	if found := x.byID[ref.Snapshot]; found != nil {
		found.refs++
	}
	x.useLayers(ref.Layers)
}

func (x *index) useLayers(ids []string) {
	for _, id := range ids {
		x.layerUsers[id]++
	}
}

func (x *index) dropLayers(ids []string) {
	for _, id := range ids {
		if x.layerUsers[id]--; x.layerUsers[id] == 0 {
			delete(x.layerUsers, id)
			x.ledger.refund(id)
			x.unused.layers = append(x.unused.layers, id)
		}
	}
}

func (x *index) collect(found *entry) {
	if found.refs > 0 || found.manifest.Tag != "" || found.displaced {
		return
	}
	delete(x.byID, found.manifest.ID)
	if x.byStep[found.manifest.StepKey] == found {
		delete(x.byStep, found.manifest.StepKey)
	}
	x.dropData(found.manifest)
}

func (x *index) dropData(m *Manifest) {
	x.ledger.refund(m.ID)
	if len(m.Brought) > 0 {
		x.dropBrought()
	}
	x.unused.snapshots = append(x.unused.snapshots, m.ID)
	x.dropLayers(m.Layers)
	x.release(Ref{Snapshot: x.remade.Take(m.ID)})
	x.dropVariants(m.ID)
	for _, step := range m.steps() {
		x.release(Ref{Snapshot: step})
	}
}

// localOf returns the id of the snapshot that is restored in place of m.
func (x *index) localOf(m *Manifest) string { return cmp.Or(x.remade.Get(m.ID), m.ID) }

func (x *index) release(ref Ref) {
	x.dropLayers(ref.Layers)
	if found := x.byID[ref.Snapshot]; found != nil {
		found.refs--
		x.collect(found)
	}
}

// dropBrought gives up the blobs of tenants' packs that no snapshot names, unless a draft may count on one.
func (x *index) dropBrought() {
	for _, d := range x.drafts {
		if d.mayBringBlobs() {
			return
		}
	}
	x.unused.blobs = append(x.unused.blobs, x.ledger.dropBrought(func(blob image.Digest) bool {
		for _, found := range x.byID {
			if !found.absent && slices.Contains(found.manifest.blobs(), blob) {
				return true
			}
		}
		return false
	})...)
}
