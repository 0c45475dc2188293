package qemu

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// maxHeld is the most memory that a capture keeps back, to write once the guest runs again.
const maxHeld = 64 << 20

// worthTracking is the size of a diff from which on the next ones had better not repeat it.
const worthTracking = 8 << 20

func (*driver) Pause(ctx context.Context, v *vmm.VMM) error {
	return withMonitor(ctx, v, func(m *monitor) error { return stop(m, v) })
}

// mappingOf looks only once, since the mapping never moves and QEMU has hundreds.
func mappingOf(v *vmm.VMM) (mapping, error) {
	if v.MemoryAddress == 0 {
		found, err := findMapping(v.Pid(), v.MemoryBytes)
		if err != nil {
			return found, err
		}
		v.MemoryAddress = found.address
	}
	return mapping{v.Pid(), v.MemoryAddress, v.MemoryBytes}, nil
}

func stop(m *monitor, v *vmm.VMM) error {
	memory, err := mappingOf(v)
	if err != nil {
		return err
	}
	m.paused = &memory
	v.Stopping()
	return m.execute("stop", nil, nil)
}

func (*driver) Paused(ctx context.Context, v *vmm.VMM) (paused bool, err error) {
	err = withMonitor(ctx, v, func(m *monitor) error {
		running, err := m.running()
		paused = err == nil && !running
		return err
	})
	return paused, err
}

func (*driver) Resume(ctx context.Context, v *vmm.VMM) error {
	return withMonitor(ctx, v, func(m *monitor) error {
		m.paused = nil
		return m.execute("cont", nil, nil)
	})
}

func (*driver) PrepareCapture(_ context.Context, v *vmm.VMM, request *hypervisor.CaptureRequest) (vmm.Capture, error) {
	paths, err := v.Lend(map[string]string{vmm.StateFile: request.GetState()})
	var buffer []byte
	if !request.GetFull() {
		buffer = bufferForWrittenPages(v)
	}
	return func(ctx context.Context) (vmm.Listing, error) {
		extents, err := capture(ctx, v, request, paths[vmm.StateFile], buffer)
		return vmm.Listed(extents...), err
	}, err
}

// bufferForWrittenPages is touched already, since a page fault costs more than a page's copy.
func bufferForWrittenPages(v *vmm.VMM) []byte {
	memory, err := mappingOf(v)
	if err != nil {
		return nil
	}
	extents, _ := memory.diff(v)
	if v.Tracking == vmm.Untried && layer.Total(extents) > worthTracking {
		v.Tracking = vmm.Tracked
		if err := memory.track(); err != nil {
			v.Tracking = vmm.Untrackable
			slog.Info("each capture of this guest takes all that it has written since it started", "pid", v.Pid(), "cause", err)
		}
	}
	const untilThePause = 256 << 10
	if size := layer.Total(extents); size <= maxHeld {
		buffer := make([]byte, size+untilThePause)
		for at := 0; at < len(buffer); at += pageSize {
			buffer[at] = 1
		}
		return buffer
	}
	return nil
}

func capture(ctx context.Context, v *vmm.VMM, request *hypervisor.CaptureRequest, state string, buffer []byte) (extents []layer.Extent, err error) {
	err = withMonitor(ctx, v, func(m *monitor) error {
		if m.paused == nil { // then it was paused, if at all, on an earlier connection
			if running, err := m.running(); err != nil {
				return err
			} else if running {
				return errdefs.Conflict.Errorf("the guest must be paused for a capture")
			}
			if err := stop(m, v); err != nil {
				return err
			}
		}
		copied := make(chan error, 1)
		go func() {
			var err error
			extents, err = m.paused.capture(v, request.GetMemory(), request.GetFull(), buffer)
			copied <- err
		}()
		return errors.Join(m.saveDevices(state), <-copied)
	})
	return extents, err
}

// saveDevices writes no memory, and needs no Xen. With "live" it would release the disks.
func (m *monitor) saveDevices(path string) error {
	return m.execute("xen-save-devices-state", map[string]any{"filename": path, "live": false}, nil)
}

// diff lists the pages that a capture must have. Without tracking they count from the boot or load, patches included.
func (m mapping) diff(v *vmm.VMM) ([]layer.Extent, error) {
	if v.Tracking == vmm.Tracked && !v.MayHaveForgotten {
		return m.changedPages()
	}
	return m.writtenPages()
}

func (m mapping) capture(v *vmm.VMM, path string, full bool, buffer []byte) (extents []layer.Extent, err error) {
	if full {
		extents, err = m.writtenPages()
	} else {
		extents, err = m.diff(v)
	}
	if err == nil && v.Tracking == vmm.Tracked {
		err = m.forgetChanges()
	}
	if err != nil {
		return nil, err
	}
	if full {
		inherited, err := layer.FileExtents(v.Path(vmm.MemoryFile))
		if err != nil {
			return nil, err
		}
		extents = layer.Union(extents, inherited)
	}
	if size := layer.Total(extents); size <= maxHeld {
		held := slices.Grow(buffer[:0], int(size))[:size]
		v.Unwritten = func(path string) error {
			return layer.Create(path, m.size, func(target *os.File) error { return scatter(target, extents, held) })
		}
		return extents, m.read(extents, held)
	}
	return extents, layer.Create(path, m.size, func(target *os.File) error { return m.copyTo(target, extents) })
}
