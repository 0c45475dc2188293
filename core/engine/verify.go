package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/reconcile"
	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm/backend"
	"github.com/forkd/forkd/core/volume"
)

// damagedDir gets what a repair takes out of use. Nothing ever removes it.
const damagedDir = "damaged"

// Damage is one thing that is not as its record says.
type Damage struct {
	Subject string
	Problem error
	// Remedy says what was done about it, or what can be.
	Remedy   string
	Repaired bool
}

// Verification is what Verify read and found.
type Verification struct {
	Snapshots, Layers, Blobs, Sandboxes, Volumes int
	Damage                                       []Damage
}

func (v *Verification) note(subject string, problem error, remedy string) {
	if problem != nil {
		v.Damage = append(v.Damage, Damage{Subject: subject, Problem: problem, Remedy: remedy})
	}
}

// setAside is note for what keeps a daemon from starting, or a good copy from being stored.
func (v *Verification) setAside(subject string, problem error, repair bool, dir string, move func() error) {
	damage := Damage{Subject: subject, Problem: problem, Remedy: "--repair moves it to " + dir}
	if repair {
		err := move()
		if damage.Repaired, damage.Remedy = err == nil, "it was moved to "+dir; err != nil {
			damage.Remedy = "it was not moved: " + err.Error()
		}
	}
	v.Damage = append(v.Damage, damage)
}

// Verify checks the records of a data directory against its files, and those against their hashes.
// The caller has claimed the directory. A repair erases nothing.
func Verify(ctx context.Context, registry backend.Registry, repair bool) (v Verification, err error) {
	ctx = tenant.As(ctx, tenant.Admin)
	e := &Engine{Config: registry.Config, reconciler: reconcile.New()}
	defer e.Close()
	inUse, err := e.backendsInUse()
	if err != nil {
		return v, err
	}
	if e.store, err = store.Open(e.path("store.db")); err != nil {
		return v, err
	}
	sandboxes, sandboxesErr := sandbox.Records(e.store).All()
	volumes, volumesErr := volume.Records(e.store).All()
	if err := errors.Join(e.store.Check(), sandboxesErr, volumesErr); err != nil {
		return v, err
	}
	if e.Backends, err = registry.Start(ctx, inUse); err != nil {
		return v, err
	}
	images, err := image.Open(e.Config.DataDir)
	if err != nil {
		return v, err
	}
	found, err := snapshot.Inspect(snapshot.Options{Dir: e.path("snapshots"), Backends: e.Backends, Images: images})
	if err != nil {
		return v, err
	}

	for _, id := range slices.Sorted(maps.Keys(found.Manifests)) {
		m := found.Manifests[id]
		// One without a tag is reported with the sandbox that references it.
		if problem := found.Check(ctx, m.Ref()); m.Tag != "" || m.StepKey != "" {
			v.note("snapshot "+owned(m.Owner, cmp.Or(m.Tag, id)), problem, "make or unpack it again")
		}
	}
	for _, record := range sandboxes {
		problem := cmp.Or(found.Check(ctx, record.Head), found.Check(ctx, snapshot.Ref{Layers: record.Mapped}))
		v.note("sandbox "+record.ID, problem, "roll it back to a snapshot that is whole, or kill it")
	}
	for _, record := range volumes {
		v.note("volume "+owned(record.Tenant, record.Name), record.Check(e.Config.DataDir), "put it back from a backup, or delete the volume")
	}
	if ctx.Err() != nil {
		return v, context.Cause(ctx)
	}
	aside := e.path(damagedDir)
	for _, id := range slices.Sorted(maps.Keys(found.Unreadable)) {
		v.setAside("snapshot "+id, found.Unreadable[id], repair, aside, func() error { return found.SetAside(ctx, id, aside) })
	}
	for _, blob := range slices.Sorted(maps.Keys(found.Blobs)) {
		if path, problem := images.Path(blob), found.Blobs[blob]; problem != nil && fsutil.Exists(path) {
			v.setAside("blob", problem, repair, aside, func() error { return fsutil.MoveInto(path, filepath.Join(aside, "blobs")) })
		}
	}
	v.Snapshots, v.Layers, v.Blobs, v.Sandboxes, v.Volumes = len(found.Manifests), len(found.Layers), len(found.Blobs), len(sandboxes), len(volumes)
	return v, nil
}

func owned(owner, name string) string {
	if owner == tenant.Admin {
		return name
	}
	return fmt.Sprintf("%s of tenant %s", name, owner)
}
