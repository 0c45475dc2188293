package sandbox

import (
	"context"

	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/volume"
)

// holdVolumes gives the children's record the mounts that were asked for, or leaves it the source's.
// Call release when they are up, or have failed.
func (m *Manager) holdVolumes(ctx context.Context, child *Record, asked []volume.Mount) (release func(), err error) {
	if asked != nil {
		if child.Volumes, err = m.Volumes.Resolve(ctx, child.Tenant, asked); err != nil {
			return nil, err
		}
	}
	return m.Volumes.Hold(child.Volumes)
}

// followVolumes serves the instance that is on record, and no other.
func (m *Manager) followVolumes(record Record, inst *vm.Instance) {
	if len(record.Volumes) > 0 {
		now := volume.Sandbox{ID: record.ID, Epoch: record.Epoch, Mounts: record.Volumes, Failed: record.State == Failed}
		if inst != nil {
			now.Guest = inst.Guest
		}
		m.Volumes.Follow(now)
	}
}
