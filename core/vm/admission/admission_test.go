package admission

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
)

const reserve = 100

var one = Use{Sandboxes: 1, MemoryMiB: 512, MilliCPU: 1000}

// rig is a controller on a host whose free memory the test sets. Each VM's private memory is its pid.
type rig struct {
	*Controller
	t         *testing.T
	available atomic.Int64
}

func newRig(t *testing.T, places int64, quotas map[string]tenant.Quota) *rig {
	r := &rig{t: t}
	r.available.Store(places * reserve)
	r.Controller = NewController(Options{
		Quota: func(owner string) tenant.Quota { return quotas[owner] }, MaxQueued: 1600, CheckDisk: func(string) error { return nil },
		Memory: Memory{
			Host:    func() (int64, int64) { return r.available.Load(), places * reserve },
			Private: func(pid int) int64 { return int64(pid) }, ChildReserve: reserve,
		},
	})
	return r
}

func (r *rig) admit(owner string, count int, wait time.Duration) ([]*Reservation, error) {
	reservations, err := r.Admit(r.t.Context(), Request{owner, count, one, wait})
	for _, reservation := range reservations {
		reservation.Occupy(one).Up(1)
		reservation.Release()
	}
	return reservations, err
}

func (r *rig) take(owner string, count int) []*Reservation {
	reservations, err := r.admit(owner, count, 0)
	require.NoError(r.t, err)
	return reservations
}

// queue returns once the request waits, or has been answered.
func (r *rig) queue(owner string, count int) <-chan []*Reservation {
	granted := make(chan []*Reservation, 1)
	go func() {
		reservations, _ := r.admit(owner, count, time.Hour)
		granted <- reservations
	}()
	synctest.Wait()
	return granted
}

func release(reservations ...*Reservation) {
	for _, reservation := range reservations {
		reservation.occupants[0].Leave()
	}
	synctest.Wait()
}

func TestThousandsThatWaitAllRunAndNeverPassTheLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 10, map[string]tenant.Quota{"small": {Sandboxes: new(3)}})
		var all, small atomic.Int64
		var rollouts sync.WaitGroup
		for i := range 3200 {
			rollouts.Go(func() {
				owner, own, limit := "large", new(atomic.Int64), int64(10)
				if i%2 == 0 {
					owner, own, limit = "small", &small, 3
				}
				reservations, err := r.admit(owner, 1, 24*time.Hour)
				if !assert.NoError(t, err) {
					return
				}
				assert.LessOrEqual(t, all.Add(1), int64(10))
				assert.LessOrEqual(t, own.Add(1), limit)
				time.Sleep(time.Second)
				all.Add(-1)
				own.Add(-1)
				reservations[0].occupants[0].Leave()
			})
		}
		rollouts.Wait()
		assert.Empty(t, r.accounts)
		assert.Zero(t, r.starting)
	})
}

func TestRoomIsKeptForTheSmallerShare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 8, nil)
		held := r.take("flood", 8)
		single, batch := r.queue("flood", 1), r.queue("modest", 2)
		release(held[0])
		_, err := r.admit("flood", 1, 0)
		require.ErrorIs(t, err, errdefs.Unavailable, "not even a call that does not wait takes it")
		release(held[1])
		require.Len(t, <-batch, 2)
		require.Empty(t, single)

		huge := r.queue("greedy", 8)
		release(held[2])
		require.Len(t, <-single, 1, "a request for the whole host holds up nobody")
		require.Empty(t, huge)
	})
}

func TestEqualOwnersAlternate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1, nil)
		held := r.take("a", 1)
		a1, a2, b1, b2 := r.queue("a", 1), r.queue("a", 1), r.queue("b", 1), r.queue("b", 1)
		for _, next := range []<-chan []*Reservation{b1, a1, b2, a2} {
			release(held...)
			require.Len(t, next, 1)
			held = <-next
		}
	})
}

func TestRefusals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 4, map[string]tenant.Quota{"a": {CPU: new(2.5)}})
		began := time.Now()
		_, err := r.admit("a", 3, time.Hour)
		require.ErrorIs(t, err, errdefs.OverQuota)
		_, err = r.admit("b", 5, time.Hour)
		require.ErrorIs(t, err, errdefs.Unavailable)
		require.Equal(t, began, time.Now(), "what could never fit does not wait")

		reservation := r.take("a", 2)[0]
		reservation.Retain()
		require.ErrorContains(t, r.Grow(t.Context(), reservation, Use{1, 512, 2000}), "max_cpu is 2.5")
		require.NoError(t, r.Grow(t.Context(), reservation, Use{1, 256, 1500}))
		require.Equal(t, Use{2, 1024, 2500}, r.Standing("a").Use)
		reservation.Release()
		require.Equal(t, Use{2, 1024, 2000}, r.Standing("a").Use, "it shrinks back if the larger VM never came")

		r.options.MaxQueued = 1
		r.queue("a", 1)
		_, err = r.admit("a", 1, time.Hour)
		require.ErrorContains(t, err, "limits.queued")
		require.Len(t, <-r.queue("b", 1), 1, "one that waits for its quota holds up nobody")
	})
}

func TestMemoryThatIsFreedElsewhereIsNoticed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 4, nil)
		r.available.Store(reserve - 1)
		require.ErrorIs(t, r.CheckFree(), errdefs.Unavailable)
		waiting := r.queue("a", 1)
		r.available.Store(reserve)
		require.Len(t, <-waiting, 1)
	})
}

func TestBudgetCountsPrivateMemoryAndReserves(t *testing.T) {
	r := newRig(t, 100, nil)
	r.options.Memory.Budget = 10 * reserve
	r.take("a", 1)[0].occupants[0].Up(4 * reserve)
	require.Equal(t, Capacity{5 * reserve, reserve, 10 * reserve, new(5)}, r.Capacity())
}

func TestTurnsGoRoundTheOwners(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		turns, served := NewFairSemaphore(2, 2), make(chan string, 10)
		finish := make(chan struct{})
		ask := func(ctx context.Context, owner string) {
			go func() {
				if done, err := turns.Acquire(ctx, owner); err == nil {
					served <- owner
					<-finish
					done()
					done()
				}
			}()
			synctest.Wait()
		}
		for range 4 {
			ask(t.Context(), "flood")
		}
		impatient, giveUp := context.WithCancel(t.Context())
		ask(impatient, "gone")
		ask(t.Context(), "other")
		giveUp()
		synctest.Wait()
		var order []string
		for range 5 {
			order = append(order, <-served)
			finish <- struct{}{}
			synctest.Wait()
		}
		require.Equal(t, []string{"flood", "flood", "other", "flood", "flood"}, order)
		taken, _ := turns.Load()
		require.Zero(t, taken)
	})
}
