package vm

import (
	"context"
	"log/slog"
	"time"

	"github.com/forkd/forkd/core/base/host"
)

const (
	// A guest gets more time for as long as its VMM writes flushProgress bytes in each flushStall, up to flushLimit.
	flushStall, flushLimit = 10 * time.Second, time.Minute
	flushProgress          = 64 << 10
)

// Flush has the guest write its files to its disk, and reports whether it did. The guest runs on meanwhile.
func (inst *Instance) Flush(ctx context.Context) bool {
	return inst.whileWriting(ctx, inst.Guest.Sync)
}

// PauseFlushed is Pause for a guest that is about to end. If it has just flushed, it does so once more, while no
// call is answered: then none can acknowledge a write that the disk lacks.
func (inst *Instance) PauseFlushed(ctx context.Context, flushed bool) (synced bool, err error) {
	synced = flushed && inst.whileWriting(ctx, inst.Guest.SyncLast)
	ctx, cancel := inst.uninterrupted(ctx) // the calls wait for the pause to hang up
	defer cancel()
	return synced, inst.Pause(ctx)
}

// FreezeAndFlush first stops the guest's programs for good.
func (inst *Instance) FreezeAndFlush(ctx context.Context) bool {
	return inst.whileWriting(ctx, inst.Guest.Freeze) && inst.Flush(ctx)
}

// whileWriting tells a guest that has much to write from one that hangs, by what the host sees of it.
func (inst *Instance) whileWriting(ctx context.Context, request func(context.Context) error) bool {
	ctx, cancel := context.WithTimeout(ctx, flushLimit)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- request(ctx) }()
	for written, ticks := host.ProcessWritten(inst.Pid), time.Tick(flushStall); ; {
		select {
		case err := <-done:
			if err != nil {
				slog.Warn("a guest has not flushed its files", "instance", inst.ID, "error", err)
			}
			return err == nil
		case <-ticks:
			before := written
			if written = host.ProcessWritten(inst.Pid); written-before < flushProgress {
				cancel()
			}
		}
	}
}
