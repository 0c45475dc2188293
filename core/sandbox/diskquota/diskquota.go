// Package diskquota charges tenants for what their guests write. The host learns of a
// write only afterwards, so a guest that goes on past the quota is paused.
package diskquota

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
)

const overDiskReason = "its disk grew while its tenant was past max_disk_mib"

// Meter measures the disks of one host's sandboxes.
type Meter struct {
	m       *sandbox.Manager
	charges sandbox.Attachment[charge]
	stop    context.CancelFunc
	working sync.WaitGroup
}

// charge is what a tenant is charged for one sandbox's disk.
type charge struct {
	// pausing is set while the sandbox is being paused for its disk.
	pausing atomic.Bool

	mu    sync.Mutex
	bytes int64
}

// New returns a meter that starts once the sandboxes are recovered.
func New(m *sandbox.Manager) *Meter {
	meter := &Meter{m: m}
	var ctx context.Context
	ctx, meter.stop = context.WithCancel(context.Background())
	m.Register(sandbox.Hooks{
		Recovered: func(context.Context) { meter.working.Go(func() { meter.run(ctx) }) },
		Changed: func(s *sandbox.Sandbox, before sandbox.Record) {
			if now := s.Record().Instance; before.Instance != "" && now != before.Instance {
				meter.count(s, now, 0)
			}
		},
		Removed: func(_ context.Context, s *sandbox.Sandbox) error { meter.count(s, s.Record().Instance, 0); return nil },
	})
	return meter
}

// Close stops measuring.
func (meter *Meter) Close() {
	meter.stop()
	meter.working.Wait()
}

func (meter *Meter) run(ctx context.Context) {
	for ticks := time.Tick(tenant.MeterInterval); ; {
		for _, s := range meter.measure(ctx) {
			if meter.isOver(s) && meter.charges.Of(s).pausing.CompareAndSwap(false, true) {
				meter.working.Go(func() { meter.pause(s.AsOwner(ctx), s) })
			}
		}
		select {
		case <-ticks:
		case <-ctx.Done():
			return
		}
	}
}

func (meter *Meter) isOver(s *sandbox.Sandbox) bool {
	record := s.Record()
	return record.State == sandbox.Running && meter.m.Tenants.ChargeDisk(record.Tenant, 0) != nil
}

// measure returns the sandboxes whose disks have grown.
func (meter *Meter) measure(ctx context.Context) (grown []*sandbox.Sandbox) {
	byInstance := map[string]*sandbox.Sandbox{}
	for _, s := range meter.m.All() {
		if record := s.Record(); record.Tenant != tenant.Admin && record.Instance != "" {
			byInstance[record.Instance] = s
		}
	}
	if len(byInstance) == 0 {
		return nil
	}
	for id, bytes := range meter.m.Launcher.MeasureDisks(ctx, slices.Collect(maps.Keys(byInstance))...) {
		if s := byInstance[id]; s != nil && meter.count(s, id, bytes) {
			grown = append(grown, s)
		}
	}
	return grown
}

// count charges for an instance's disk, unless the sandbox has moved on from that instance.
func (meter *Meter) count(s *sandbox.Sandbox, instance string, bytes int64) (grew bool) {
	c := meter.charges.Of(s)
	c.mu.Lock()
	defer c.mu.Unlock()
	record := s.Record()
	if record.Instance != instance || (bytes > 0 && s.Life().Err() != nil) {
		return false
	}
	meter.m.Tenants.CountDisk(record.Tenant, bytes-c.bytes)
	grew, c.bytes = bytes > c.bytes, bytes
	return grew
}

func (meter *Meter) pause(ctx context.Context, s *sandbox.Sandbox) {
	defer meter.charges.Of(s).pausing.Store(false)
	err := s.Operate(ctx, func(ctx context.Context, op *sandbox.Operation) error {
		// A capture has its data twice for a moment, and this may have waited for one.
		if meter.measure(ctx); !meter.isOver(s) {
			return nil
		}
		return op.Pause(ctx, func(record *sandbox.Record) { record.Reason = overDiskReason })
	})
	if err != nil && s.Life().Err() == nil && ctx.Err() == nil {
		slog.Warn("pausing a sandbox whose tenant is past its disk quota", "sandbox", s.ID, "error", err)
	}
}
