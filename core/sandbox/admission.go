package sandbox

import (
	"context"
	"errors"
	"time"

	"github.com/forkd/forkd/core/vm/admission"
)

// longestTurn ends the turn of a start that drags on, so that guests that hang cannot hold up all others.
const longestTurn = 10 * time.Second

// use is what the sandbox counts for while it runs: the most that it could take.
func (r Record) use() admission.Use {
	use := admission.Use{Sandboxes: 1, MemoryMiB: r.MemoryMiB, MilliCPU: admission.MilliCPU(float64(r.VCPUs))}
	if r.Limits.MemoryMiB > 0 {
		use.MemoryMiB = min(use.MemoryMiB, r.Limits.MemoryMiB)
	}
	if r.Limits.CPU > 0 {
		use.MilliCPU = min(use.MilliCPU, admission.MilliCPU(r.Limits.CPU))
	}
	return use
}

// admit returns seats for count sandboxes like the record. With a wait, hold no sandbox's change.
func (m *Manager) admit(ctx context.Context, like Record, count int, wait time.Duration) ([]*admission.Reservation, error) {
	if err := m.parts.Tenants.ChargeDisk(like.Tenant, 0); err != nil {
		return nil, err
	}
	request := admission.Request{Owner: like.Tenant, Count: count, Each: like.use(), Wait: wait}
	if m.parts.Fleet != nil {
		return m.parts.Fleet.Admit(ctx, request)
	}
	return m.parts.Gate.Admit(ctx, request)
}

// awaitTurn lets the owners take turns at the CPUs that starting a VM needs.
func (m *Manager) awaitTurn(ctx context.Context, owner string) (done func(), err error) {
	end, err := m.starting.Acquire(ctx, owner)
	if err != nil {
		return nil, err
	}
	m.pool.giveWay()
	if err := m.parts.Gate.CheckFree(); err != nil {
		end()
		return nil, err
	}
	overdue := time.AfterFunc(longestTurn, end)
	return func() {
		overdue.Stop()
		end()
	}, nil
}

// seatFor readies the sandbox's seat for its next instance. It needs change, and settleSeat must follow.
func (m *Manager) seatFor(ctx context.Context, s *sandbox, next Record) error {
	if s.seat != nil {
		err := s.seat.Grow(next.use())
		if err == nil && m.parts.Fleet != nil {
			err = m.parts.Fleet.Cover(ctx, next.Tenant)
		}
		return err
	}
	seats, err := m.admit(ctx, next, 1, 0)
	if err == nil {
		s.seat = seats[0]
	}
	return err
}

// settleSeat makes the seat match the instance, or frees it if there is none. It needs change.
func (s *sandbox) settleSeat() {
	if record, inst := s.current(); inst != nil {
		s.seat.Occupy(inst.Pid, record.use())
	} else {
		s.seat.Release()
		s.seat = nil
	}
}

var errAsleep = errors.New("the sandbox needs a seat")

// awake runs step with change held, on a sandbox that it has woken if need be. While that waits
// for room, nothing is locked, so it can still be killed. A nil wait is the sandbox's own.
func (m *Manager) awake(ctx context.Context, id string, wait *time.Duration, step func(*sandbox)) (Status, error) {
	s, err := m.find(ctx, id)
	if err != nil {
		return Status{}, err
	}
	select { // one seat serves all who want it awake
	case s.waking <- struct{}{}:
		defer func() { <-s.waking }()
	case <-ctx.Done():
		return Status{}, context.Cause(ctx)
	}
	var seat *admission.Reservation
	defer func() { seat.Release() }()
	for {
		status, err := m.change(ctx, id, func(s *sandbox) error {
			if record, _ := s.current(); record.State == Paused {
				if seat == nil {
					return errAsleep
				}
				s.seat, seat = seat, nil
				defer s.settleSeat()
			}
			err := m.wake(ctx, s)
			if err == nil {
				step(s)
			}
			return err
		})
		if !errors.Is(err, errAsleep) {
			return status, err
		}
		if seat, err = m.awaitSeat(ctx, s, wait); err != nil {
			return Status{}, err
		}
	}
}

func (m *Manager) awaitSeat(ctx context.Context, s *sandbox, wait *time.Duration) (*admission.Reservation, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.life, func() { cancel(context.Cause(s.life)) })()
	record, _ := s.current()
	if wait == nil {
		wait = &record.Wait
	}
	seats, err := m.admit(ctx, record, 1, *wait)
	if err != nil {
		return nil, err
	}
	return seats[0], nil
}
