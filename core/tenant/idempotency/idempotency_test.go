package idempotency

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
)

type rig struct {
	Ledger
	runs int
}

// send returns the number of the run whose reply it got.
func (r *rig) send(ctx context.Context, key string, size int) (int, error) {
	earlier, err := r.Do(ctx, key, nil, func(context.Context) *Reply {
		r.runs++
		return &Reply{Status: r.runs, Body: make([]byte, size)}
	})
	if earlier != nil {
		return earlier.Status, nil
	}
	return r.runs, err
}

func (r *rig) require(ctx context.Context, t *testing.T, key string, size, run int) {
	t.Helper()
	got, err := r.send(ctx, key, size)
	require.NoError(t, err)
	require.Equal(t, run, got)
}

func TestAKeyIsItsCallersForTenMinutes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r rig
		admin, acme := asAdmin(t), tenant.As(t.Context(), "acme")
		r.require(admin, t, "a", 1, 1)
		r.require(acme, t, "a", 1, 2)
		time.Sleep(keptFor - time.Second)
		r.require(admin, t, "a", 1, 1)
		require.NoError(t, r.Erase(acme))
		r.require(acme, t, "a", 1, 3)
		time.Sleep(2 * time.Second)
		r.require(admin, t, "a", 1, 4)
		r.require(acme, t, "a", 1, 3)
	})
}

func TestARepeatWaitsForTheFirstAndTakesOverIfThatDidNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r rig
		for want, first := range map[int]*Reply{7: {Status: 7}, 1: nil} {
			go func() {
				_, _ = r.Do(asAdmin(t), fmt.Sprint(want), nil, func(context.Context) *Reply {
					time.Sleep(time.Minute)
					return first
				})
			}()
			synctest.Wait()
			r.require(asAdmin(t), t, fmt.Sprint(want), 0, want)
		}
	})
}

func TestWhatIsKeptIsBounded(t *testing.T) {
	var r rig
	ctx := asAdmin(t)
	r.require(ctx, t, "old", maxKeptBytes/2, 1)
	r.require(ctx, t, "new", maxKeptBytes/2+1, 2)
	r.require(ctx, t, "huge", maxKeptBytes+1, 3)
	for _, key := range []string{"old", "huge"} {
		_, err := r.send(ctx, key, 0)
		require.ErrorIs(t, err, errdefs.Conflict)
	}
	r.require(ctx, t, "new", 0, 2)
	for i := range maxKeptCalls {
		_, _ = r.send(ctx, fmt.Sprint(i), 0)
	}
	require.Len(t, r.books[tenant.Admin].calls, maxKeptCalls)
	require.Zero(t, r.books[tenant.Admin].bytes)
}

func TestBadKeysAreRefused(t *testing.T) {
	var r rig
	r.require(asAdmin(t), t, "a", 0, 1)
	_, err := r.Do(asAdmin(t), "a", []byte("other"), nil)
	require.ErrorContains(t, err, "another request")
	for _, key := range []string{"", "é", strings.Repeat("k", maxKeyLength+1)} {
		_, err := r.send(asAdmin(t), key, 0)
		require.ErrorIs(t, err, errdefs.Invalid)
	}
	require.Equal(t, 1, r.runs)
}

func asAdmin(t testing.TB) context.Context { return tenant.As(t.Context(), tenant.Admin) }
