// Package reclaim gets memory back from guests that have used much, where the hypervisor can take it.
// A guest that does not cooperate keeps what it has, and only its limit bounds that.
package reclaim

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/sandbox"
)

const (
	interval = 5 * time.Second
	// worthReclaiming is the private memory below which a guest is left alone.
	worthReclaiming = 64 << 20
	// coldAfter is how long a sandbox has had no call when its file cache counts as cold.
	coldAfter = time.Minute
)

// Reclaimer watches the memory of one host's sandboxes.
type Reclaimer struct {
	m       *sandbox.Manager
	states  sandbox.Attachment[state]
	stop    context.CancelFunc
	working sync.WaitGroup
}

// state belongs to whoever has set asking.
type state struct {
	asking atomic.Bool
	// reporting is the instance that was told to report its free pages, and emptied the start of the idle time in which its cache was dropped.
	reporting string
	emptied   time.Time
}

// New returns one that starts once the sandboxes are recovered.
func New(m *sandbox.Manager) *Reclaimer {
	r := &Reclaimer{m: m}
	var ctx context.Context
	ctx, r.stop = context.WithCancel(context.Background())
	if m.Backends.Hypervisor.Info.GetFreesPages() {
		m.Register(sandbox.Hooks{Recovered: func(context.Context) { r.working.Go(func() { r.run(ctx) }) }})
	}
	return r
}

// Close stops watching.
func (r *Reclaimer) Close() {
	r.stop()
	r.working.Wait()
}

func (r *Reclaimer) run(ctx context.Context) {
	for ctxutil.Sleep(ctx, interval) == nil {
		for _, s := range r.m.All() {
			r.consider(ctx, s)
		}
	}
}

func (r *Reclaimer) consider(ctx context.Context, s *sandbox.Sandbox) {
	last := r.states.Of(s)
	if last.asking.Load() {
		return
	}
	instance, guest, idle := s.Record().Instance, s.Guest(), s.IdleSince()
	isCold := !idle.IsZero() && time.Since(idle) >= coldAfter && !idle.Equal(last.emptied)
	if guest == nil || (last.reporting == instance && !isCold) || host.WrittenMemory(s.Pid()) < worthReclaiming {
		return
	}
	last.asking.Store(true)
	r.working.Go(func() {
		defer last.asking.Store(false)
		_ = guest.Reclaim(ctx, isCold) // one that cannot is asked again when its cache is next cold
		if last.reporting = instance; isCold {
			last.emptied = idle
		}
	})
}
