package firecracker

import (
	"context"
	"os"
	"path/filepath"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// pause is a connection on which the guest is known to be paused. It is kept until the resume, or a failure.
type pause struct {
	api
	captured bool
}

// whilePaused reports false, and does nothing, if the guest runs.
func whilePaused(ctx context.Context, v *vmm.VMM, use func(*pause) error) (paused bool, err error) {
	p, paused := v.Control.(*pause)
	if !paused {
		p = &pause{api: newAPI(v.Socket(vmm.ControlSocket), v.Ended())}
		v.Control = p
		paused, err = p.paused(ctx)
	}
	if paused && err == nil {
		err = use(p)
	}
	if !paused || err != nil {
		v.HangUp()
	}
	return paused, err
}

func (*driver) Pause(ctx context.Context, v *vmm.VMM) error {
	p := &pause{api: newAPI(v.Socket(vmm.ControlSocket), v.Ended())}
	v.HangUp()
	// The question also opens the connection, before the guest has to wait for that.
	paused, err := p.paused(ctx)
	if v.Stopping(); err == nil && !paused {
		err = p.setState(ctx, models.VMStatePaused)
	}
	if v.Control = p; err != nil {
		v.HangUp()
	}
	return err
}

func (*driver) Paused(ctx context.Context, v *vmm.VMM) (bool, error) {
	return whilePaused(ctx, v, func(*pause) error { return nil })
}

func (d *driver) PrepareCapture(_ context.Context, v *vmm.VMM, request *hypervisor.CaptureRequest) (vmm.Capture, error) {
	kind := models.SnapshotCreateParamsSnapshotTypeDiff
	// A diff is a sparse file, and says nothing where the file system blurs its holes.
	d.probeHoles.Do(func() { d.exactHoles = layer.HasExactHoles(filepath.Dir(request.GetMemory())) })
	if request.GetFull() || !d.exactHoles || v.MayHaveForgotten {
		kind = models.SnapshotCreateParamsSnapshotTypeFull
	}
	// Firecracker would write into a file that is there, and its old data would pass for changes.
	if err := os.RemoveAll(request.GetMemory()); err != nil {
		return nil, err
	}
	var staged *staging
	if kind == models.SnapshotCreateParamsSnapshotTypeDiff {
		staged = stageInMemory(v)
	}
	lendDisk := func() (map[string]string, error) {
		return v.Lend(map[string]string{vmm.StateFile: request.GetState(), vmm.MemoryFile: request.GetMemory()})
	}
	var paths map[string]string
	var err error
	if staged != nil {
		paths = staged.paths
	} else if paths, err = lendDisk(); err != nil {
		return nil, err
	}
	return func(ctx context.Context) (vmm.Listing, error) {
		if staged != nil && !staged.fits(v) { // the guest has written much since
			staged.close()
			staged = nil
			if paths, err = lendDisk(); err != nil {
				return nil, err
			}
		}
		switch err := create(ctx, v, kind, paths); {
		case err != nil:
			staged.close()
			return nil, err
		case staged != nil:
			return func() ([]layer.Extent, error) { return staged.writeLater(v, request.GetState()) }, nil
		case kind == models.SnapshotCreateParamsSnapshotTypeFull:
			return vmm.Listed(layer.Extent{Length: v.MemoryBytes}), nil
		}
		return func() ([]layer.Extent, error) { return layer.FileExtents(request.GetMemory()) }, nil
	}, nil
}

func create(ctx context.Context, v *vmm.VMM, kind string, paths map[string]string) error {
	paused, err := whilePaused(ctx, v, func(p *pause) error {
		if err := p.liftRates(ctx, v.Rates); err != nil {
			return err
		}
		p.captured = true
		return p.createSnapshot(ctx, kind, paths[vmm.StateFile], paths[vmm.MemoryFile])
	})
	if err == nil && !paused {
		return errdefs.Conflict.Errorf("the guest must be paused for a capture")
	}
	return err
}

// Resume works round a fault of 1.16: each resume blocks vsock until the guest
// has acknowledged a reset, which only the saving of device state sends.
func (*driver) Resume(ctx context.Context, v *vmm.VMM) error {
	defer v.HangUp()
	_, err := whilePaused(ctx, v, func(p *pause) error {
		if err := p.imposeRates(ctx, v.Rates); err != nil {
			return err
		}
		if !p.captured {
			// It fails at opening its file: after the reset is sent, and before the dirty pages are forgotten.
			_ = p.createSnapshot(ctx, models.SnapshotCreateParamsSnapshotTypeDiff, "absent/state", "absent/memory")
		}
		return p.setState(ctx, models.VMStateResumed)
	})
	return err
}
