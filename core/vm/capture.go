package vm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
)

// tracking says what the VMM's next list of changed pages counts from.
type tracking int

const (
	// fromUnknown follows a capture that was not committed, or an adoption: a
	// capture makes the VMM forget, so only a full one is sure to be complete.
	fromUnknown tracking = iota
	// fromZeros follows a boot.
	fromZeros
	// fromHead follows a restore or a committed capture.
	fromHead
)

// CaptureOptions say where and how to save an instance.
type CaptureOptions struct {
	// State is the file for the devices, and Dir the directory of the new layer.
	State, Dir string
	// Full makes a layer that needs no chain beneath it.
	Full bool
	// Hold leaves the guest stopped, until the instance's Resume or Park.
	Hold bool
	// Flushed says that Flush has just succeeded.
	Flushed bool
	// Lean lets the guest lose its file cache after large writes, which would otherwise be stored as memory too.
	// It suits a capture that is seldom restored: children would each read the files again, in place of sharing them.
	Lean bool
}

// Capture is an instance's memory, devices and disk from one instant, on their way to being a layer.
type Capture struct {
	// Stopped is how long the guest was stopped for it, unless it was held.
	Stopped time.Duration
	// Synced means that the disk has all the files that the guest had when the capture was asked for.
	Synced bool

	launcher *Launcher
	inst     *Instance
	options  CaptureOptions
	seal     *storage.Seal
	memory   []layer.Extent
	// complete means that memory outside the extents is zero, and not unchanged.
	complete bool
}

// Capture stops the guest for as short a time as it can. After a failure the
// guest runs on. Captures of one instance must not overlap.
func (inst *Instance) Capture(ctx context.Context, options CaptureOptions) (*Capture, error) {
	ctx, cancel := inst.uninterrupted(ctx)
	defer cancel()
	full := options.Full || inst.tracking == fromUnknown
	c := inst.launcher.newCapture(inst.ID, options)
	c.inst, c.complete = inst, full || inst.tracking == fromZeros

	if written := inst.discardFreeBlocks(ctx); options.Lean && written >= largeWrite {
		inst.dropFileCache(ctx)
	}
	if options.Hold && options.Flushed { // it cannot be asked afterwards
		inst.askForLayout(ctx)
	}
	vmms := inst.launcher.backends.Hypervisor.Client
	request := &hypervisor.CaptureRequest{Id: inst.ID, State: options.State, Memory: c.path(layer.Memory), Full: full}
	if _, err := vmms.PrepareCapture(ctx, request); err != nil && !errors.Is(err, errdefs.Unsupported) {
		return nil, fmt.Errorf("capturing the guest: %w", err)
	}
	// The guest's stop then lasts only as long as the longer of the capture and the seal.
	withPause := !options.Hold && inst.launcher.backends.Hypervisor.Info.GetCapturesWithPause()
	var err error
	switch c.Synced = options.Flushed; {
	case options.Hold:
		c.Synced, err = inst.PauseFlushed(ctx, options.Flushed)
	case withPause:
		inst.tracking = fromUnknown // also if its answer is lost
		err = inst.pauseBy(ctx, func(ctx context.Context) (*hypervisor.Done, error) { return vmms.PauseAndCapture(ctx, request) })
	default:
		err = inst.Pause(ctx)
	}
	if err != nil {
		return nil, err
	}
	inst.tracking = fromUnknown
	var captured *hypervisor.Captured
	collect := func() (err error) {
		captured, err = vmms.Capture(ctx, request)
		return err
	}
	var meanwhile errgroup.Group
	if !withPause {
		meanwhile.Go(collect)
	}
	_, err = inst.launcher.backends.Storage.Client.SealDisk(ctx, c.seal)
	if err = errors.Join(meanwhile.Wait(), err); err == nil && !options.Hold {
		err = inst.Resume(ctx)
	}
	if err == nil && withPause {
		err = collect()
	}
	if err == nil {
		_, err = vmms.FinishCapture(ctx, request)
	}
	if err != nil {
		return nil, fmt.Errorf("capturing the guest: %w", errors.Join(err, inst.Resume(ctx)))
	}
	c.Stopped, c.memory = inst.stoppedFor, memory.DecodeExtents(captured.GetExtents())
	return c, nil
}

// ErrNoDisk is wrapped by CaptureDisk's error for a disk that the backend does not have.
var ErrNoDisk = errors.New("the disk is gone")

// CaptureDisk saves the disk alone of an instance that is stopped or has ended, with no change to its memory.
func (l *Launcher) CaptureDisk(ctx context.Context, id string, machine Machine, dir string) (*Capture, error) {
	c := l.newCapture(id, CaptureOptions{Dir: dir})
	if _, err := l.backends.Storage.Client.SealDisk(context.WithoutCancel(ctx), c.seal); errors.Is(err, errdefs.NotFound) {
		return nil, fmt.Errorf("%w: %w", ErrNoDisk, err)
	} else if err != nil {
		return nil, err
	}
	return c, layer.Create(c.path(layer.Memory), machine.MemoryMiB<<20, func(*os.File) error { return nil })
}

func (l *Launcher) newCapture(id string, options CaptureOptions) *Capture {
	return &Capture{launcher: l, options: options, seal: &storage.Seal{Id: id, Seal: ident.New("seal")}}
}

func (c *Capture) path(part layer.Part) string { return filepath.Join(c.options.Dir, string(part)) }

// Finish makes the layer, while the guest runs on. head is the chain of the
// instance's last committed capture, or else the one that it started from.
func (c *Capture) Finish(ctx context.Context, head layer.Chain) (*layer.Layer, error) {
	disk, err := c.finishDisk(context.WithoutCancel(ctx), head)
	if err != nil {
		return nil, err
	}
	var beneath []layer.Piece
	if !c.options.Full {
		beneath = head.Pieces(layer.Memory)
	}
	pages := c.memory
	if c.complete {
		pages = layer.Union(pages, layer.Extents(beneath))
	}
	if pages, err = c.dropFreePages(ctx, pages, beneath); err != nil {
		return nil, err
	}
	// A parent's first capture has nothing to drop but a few pages of zeros.
	if len(head) > 0 {
		if pages, err = layer.DropUnchanged(c.path(layer.Memory), pages, beneath); err != nil {
			return nil, err
		}
	}
	return layer.Finish(c.options.Dir, pages, disk)
}

func (c *Capture) finishDisk(ctx context.Context, head layer.Chain) ([]layer.Extent, error) {
	path := c.path(layer.Disk)
	exported, err := c.launcher.backends.Storage.Client.ExportSeal(ctx, &storage.ExportSealRequest{Seal: c.seal, Path: path})
	if err != nil {
		return nil, err
	}
	extents := memory.DecodeExtents(exported.GetExtents())
	switch {
	case c.options.Full:
		return c.flattenDisk(head, extents)
	case exported.GetExact() || len(head) == 0:
		return extents, nil
	}
	return layer.DropUnchanged(path, extents, head.Pieces(layer.Disk))
}

// flattenDisk replaces the exported changes with the whole disk.
func (c *Capture) flattenDisk(head layer.Chain, changes []layer.Extent) ([]layer.Extent, error) {
	size, err := head.Size(layer.Disk)
	if err != nil {
		return nil, err
	}
	top := &layer.Layer{Dir: c.options.Dir, Parts: map[layer.Part]layer.Content{layer.Disk: {Size: size, Extents: changes}}}
	whole, flat := append(slices.Clip(head), top), c.path(layer.Disk)+".flat"
	if err := whole.Flatten(layer.Disk, flat); err != nil {
		return nil, err
	}
	return layer.Extents(whole.Pieces(layer.Disk)), os.Rename(flat, c.path(layer.Disk))
}

// Committed says that chain holds this capture and is on record as the
// instance's head, so that the next capture need only hold what changes from here.
func (c *Capture) Committed(ctx context.Context, chain []string) error {
	if c.inst != nil { // a capture of the disk alone leaves the VMM's count as it was
		c.inst.tracking = fromHead
	}
	_, err := c.launcher.backends.Storage.Client.RebaseDisk(context.WithoutCancel(ctx), &storage.RebaseRequest{Seal: c.seal, Chain: chain})
	return err
}
