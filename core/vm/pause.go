package vm

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/plugin/hypervisor"
)

const (
	resumeTries, resumeDelay = 5, 100 * time.Millisecond
	// maxClockLag is how much stopped time may add up before the guest's clock is set again.
	maxClockLag = 250 * time.Millisecond
)

// Pause stops the guest, and holds calls to it back. After a failure the guest runs on.
func (inst *Instance) Pause(ctx context.Context) error {
	return inst.pauseBy(ctx, func(ctx context.Context) (*hypervisor.Done, error) {
		return inst.launcher.backends.Hypervisor.Client.Pause(ctx, &hypervisor.Instance{Id: inst.ID})
	})
}

func (inst *Instance) pauseBy(ctx context.Context, call func(context.Context) (*hypervisor.Done, error)) (err error) {
	// A VMM flushes the disk while the guest is stopped, so little must be left for that.
	_ = fsutil.Sync(inst.disk)
	if inst.reconnect, err = inst.Guest.Suspend(ctx); err != nil {
		return err
	}
	ctx, cancel := inst.uninterrupted(ctx)
	defer cancel()
	inst.stoppedAt = time.Now()
	if _, err := call(ctx); err != nil {
		return errors.Join(err, inst.Resume(ctx))
	}
	return nil
}

// Resume undoes Pause, and otherwise does nothing. If the guest cannot be made to run, the instance dies.
func (inst *Instance) Resume(ctx context.Context) error {
	if inst.reconnect == nil {
		return nil
	}
	defer inst.releaseCalls()
	ctx, cancel := inst.uninterrupted(ctx)
	defer cancel()
	stopped, err := inst.run(ctx)
	if err != nil {
		inst.giveUp(err)
		return err
	}
	inst.stoppedFor = cmp.Or(stopped, time.Since(inst.stoppedAt))
	if inst.clockLag += inst.stoppedFor; inst.clockLag > maxClockLag {
		inst.clockLag = 0
		go func() { _ = inst.Guest.SetClock(inst.ended) }()
	}
	return nil
}

// run tries hard, since a guest that stays stopped is as good as lost.
func (inst *Instance) run(ctx context.Context) (stopped time.Duration, err error) {
	for try := 1; ; try++ {
		resumed, err := inst.launcher.backends.Hypervisor.Client.Resume(ctx, &hypervisor.Instance{Id: inst.ID})
		if err == nil || try == resumeTries || ctx.Err() != nil {
			return time.Duration(resumed.GetStoppedMicros()) * time.Microsecond, err
		}
		time.Sleep(resumeDelay)
	}
}

// giveUp keeps a guest that stays stopped from passing for one that runs.
func (inst *Instance) giveUp(cause error) { inst.die("its VMM could not be resumed: " + cause.Error()) }

// Park is for a stopped guest that has been saved and will be woken as another
// instance. Its calls in flight wait on the client that it returns.
func (inst *Instance) Park() *guest.Client {
	inst.Guest.Park()
	inst.releaseCalls()
	return inst.Guest
}

func (inst *Instance) releaseCalls() {
	if inst.reconnect != nil {
		inst.reconnect()
		inst.reconnect = nil
	}
}

// uninterrupted outlasts the caller, and not the instance.
func (inst *Instance) uninterrupted(ctx context.Context) (context.Context, func()) {
	ctx, timedOut := uninterrupted(ctx)
	ctx, stop := inst.WhileAlive(ctx)
	return ctx, func() { stop(); timedOut() }
}

// WhileAlive returns a context that also ends with the instance.
func (inst *Instance) WhileAlive(ctx context.Context) (_ context.Context, stop func()) {
	return ctxutil.Either(ctx, inst.ended)
}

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
