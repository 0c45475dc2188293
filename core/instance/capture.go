package instance

import (
	"context"
	"path/filepath"

	"github.com/forkd/forkd/core/ident"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
)

// Freeze stops a guest that was booted, for good, and writes its devices to the
// file state and its memory and disk, all from one instant, as a base layer in dir.
func (inst *Instance) Freeze(ctx context.Context, state, dir string) error {
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	vmms, disks := inst.runner.backends.Hypervisor.Client, inst.runner.backends.Storage.Client

	if _, err := vmms.Pause(ctx, &hypervisor.Instance{Id: inst.ID}); err != nil {
		return err
	}
	captured, err := vmms.Capture(ctx, &hypervisor.CaptureRequest{Id: inst.ID, State: state, Memory: filepath.Join(dir, string(layer.Memory))})
	if err != nil {
		return err
	}
	seal := &storage.Seal{Id: inst.ID, Seal: ident.New("seal")}
	if _, err := disks.SealDisk(ctx, seal); err != nil {
		return err
	}
	exported, err := disks.ExportSeal(ctx, &storage.ExportSealRequest{Seal: seal, Path: filepath.Join(dir, string(layer.Disk))})
	if err != nil {
		return err
	}
	_, err = layer.Finish(dir, memory.DecodeExtents(captured.GetExtents()), memory.DecodeExtents(exported.GetExtents()))
	return err
}
