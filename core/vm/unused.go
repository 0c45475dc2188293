package vm

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/vm/freepages"
)

// What a guest has freed is left out of its captures. It then reads as whatever the layers beneath have, which is
// harmless, since the guest writes it before it reads it. A guest that lies about it damages only its own snapshots.

const (
	// worthLooking is the least memory or disk among which the free part is looked for.
	worthLooking = 8 << 20
	largeWrite   = 64 << 20
	askTimeout   = 15 * time.Second
	// blockGroup is the unit in which ext4 keeps its free blocks.
	blockGroup = 128 << 20
)

// discardFreeBlocks frees the part of the instance's own disk that no file has any more. It returns how much is left of what was written since the last capture.
func (inst *Instance) discardFreeBlocks(ctx context.Context) int64 {
	disks := inst.launcher.backends.Storage.Client
	begun, err := disks.BeginDiscard(ctx, &storage.Instance{Id: inst.ID})
	stored := memory.DecodeExtents(begun.GetExtents())
	if layer.Total(stored) >= worthLooking {
		if free := inst.freeBlocks(ctx, layer.Widen(stored, blockGroup)); len(free) > 0 {
			_, err = disks.Discard(ctx, &storage.DiscardRequest{Id: inst.ID, Extents: memory.EncodeExtents(free)})
			stored = layer.Subtract(stored, free)
		}
	}
	if err != nil && !errors.Is(err, errdefs.Unsupported) && ctx.Err() == nil {
		slog.Warn("discarding the blocks that a guest has freed", "instance", inst.ID, "error", err)
	}
	return layer.Total(stored)
}

func (inst *Instance) freeBlocks(ctx context.Context, among []layer.Extent) (free []layer.Extent) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	var asked []*wire.Ranges_Range
	for _, extent := range among {
		asked = append(asked, &wire.Ranges_Range{Offset: extent.Offset, Length: extent.Length})
	}
	listed, _ := inst.Guest.FreeBlocks(ctx, asked) // an old agent cannot say
	for _, each := range listed {
		free = append(free, layer.Extent{Offset: each.GetOffset(), Length: each.GetLength()})
	}
	return free
}

func (inst *Instance) dropFileCache(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	_ = inst.Guest.Reclaim(ctx, true) // if it cannot, the cache is stored
}

func (inst *Instance) askForLayout(ctx context.Context) {
	if inst.layout == nil {
		ctx, cancel := context.WithTimeout(ctx, askTimeout)
		defer cancel()
		inst.layout, _ = inst.Guest.Layout(ctx) // without it, all pages are kept
	}
}

// dropFreePages returns those of the captured pages that the guest's kernel did not have on its free lists.
func (c *Capture) dropFreePages(ctx context.Context, pages []layer.Extent, beneath []layer.Piece) ([]layer.Extent, error) {
	if c.inst == nil || layer.Total(pages) < worthLooking {
		return pages, nil
	} else if !c.options.Hold {
		c.inst.askForLayout(ctx)
	}
	layout, path := c.inst.layout, c.path(layer.Memory)
	if layout.GetVmcoreinfo() == 0 {
		return pages, nil
	}
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	content, err := layer.NewReader(layer.Over(beneath, path, pages))
	if err != nil {
		return nil, err
	}
	defer content.Close()
	free, err := freepages.Find(freepages.Memory{ReaderAt: content, Size: info.Size(), HighBytes: layout.GetHighBytes()}, layout.GetVmcoreinfo(), pages)
	if err != nil {
		slog.Info("a capture keeps the guest's free pages", "instance", c.inst.ID, "cause", err)
		return pages, nil
	}
	used := layer.Subtract(pages, free)
	return used, layer.Drop(path, layer.Subtract(pages, used))
}
