package sandbox

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
)

// Sandbox is one sandbox on this host.
type Sandbox struct {
	ID string

	m *Manager
	// life ends when it is killed or moves away, or the daemon stops. Its cause is the error for any later call.
	life        context.Context
	end         context.CancelCauseFunc
	attachments sync.Map
	// erased is closed when all that it had is gone, or eraseErr says why not yet.
	erased   chan struct{}
	eraseErr error
	// preempting is set while somebody tries to preempt it.
	preempting atomic.Bool

	// waking is held by the one call that waits for capacity to wake it.
	waking lock
	// operating is held through an Operation, and guards the next two fields.
	operating lock
	// parked has the calls that were in flight when it was paused.
	parked *guest.Client
	// pinned are references that are off the record, and that its VM's disk may still read from.
	pinned []snapshot.Ref
	// editing is held by an Editor, and guards the next two fields.
	editing lock
	// incoming is a VM whose link is open and that is not on record yet.
	incoming *vm.Instance
	removed  bool

	mu     sync.Mutex
	record Record
	// instance is nil unless the state is Running.
	instance *vm.Instance
	// leaving sends new calls to wait for the operation, since the instance is about to end.
	leaving bool
	calls   int
	// lastUsed is the end of the last call, and lastBusy that of the last process, as far as is known.
	lastUsed, lastBusy, renewed time.Time
	// sparedUntil puts off the next attempt to preempt it.
	sparedUntil time.Time
	timer       *time.Timer
}

// lock is a mutex whose waiters can give up.
type lock chan struct{}

func newLock() lock { return make(lock, 1) }

// Acquire returns the cause of ctx if that ends first.
func (l lock) Acquire(ctx context.Context) error {
	select {
	case l <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Release follows an Acquire that has succeeded.
func (l lock) Release() { <-l }

func (s *Sandbox) current() (Record, *vm.Instance) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record, s.instance
}

// Record returns the sandbox as it is now, or was at its end.
func (s *Sandbox) Record() Record {
	record, _ := s.current()
	return record
}

// Guest is nil unless the sandbox runs. A call through it does not count as use: see Visit for that.
func (s *Sandbox) Guest() *guest.Client {
	if _, inst := s.current(); inst != nil {
		return inst.Guest
	}
	return nil
}

// Pid is its VMM's, or 0.
func (s *Sandbox) Pid() int {
	if _, inst := s.current(); inst != nil {
		return inst.Pid
	}
	return 0
}

// Status also measures the VM.
func (s *Sandbox) Status() Status {
	record, inst := s.current()
	if inst == nil {
		return Status{Record: record}
	}
	return Status{Record: record, Pid: inst.Pid, Memory: host.ProcessMemory(inst.Pid)}
}

// Life ends when the sandbox is killed or moves away, or the daemon stops.
func (s *Sandbox) Life() context.Context { return s.life }

// WasKilled tells a kill from the other ends of its Life.
func (s *Sandbox) WasKilled() bool { return errors.Is(context.Cause(s.life), errdefs.NotFound) }

// AsOwner has the names that a call uses, and the bytes that it stores, be the sandbox's tenant's, whoever makes the call.
func (s *Sandbox) AsOwner(ctx context.Context) context.Context {
	return tenant.As(ctx, s.Record().Tenant)
}

func (s *Sandbox) setLeaving(leaving bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leaving = leaving
}

func failedError(record Record) error {
	return errdefs.Conflict.Errorf("sandbox %s has failed, and can be restarted from its disk: %s", record.ID, record.Reason)
}
