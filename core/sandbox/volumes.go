package sandbox

import (
	"context"

	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/volume"
)

// holdVolumes gives the children's model the mounts that were asked for, or leaves it the source's.
// Call release when they are up, or have failed.
func (m *Manager) holdVolumes(ctx context.Context, owner string, model *Record, asked []volume.Mount) (release func(), err error) {
	if asked != nil {
		if model.Volumes, err = m.parts.Volumes.Resolve(ctx, owner, asked); err != nil {
			return nil, err
		}
	}
	return m.parts.Volumes.Hold(model.Volumes)
}

// followVolumes serves the instance that is on record, and no other. It needs change.
func (m *Manager) followVolumes(s *sandbox, record Record, inst *vm.Instance) {
	if s.gone != nil {
		m.parts.Volumes.End(record.ID)
	} else if len(record.Volumes) > 0 {
		now := volume.Sandbox{ID: record.ID, Epoch: record.Epoch, Mounts: record.Volumes, Failed: record.State == Failed}
		if inst != nil {
			now.Guest = inst.Guest
		}
		m.parts.Volumes.Follow(now)
	}
}
