// Package reconcile retries clean-ups that have failed, so that nothing stays behind until the daemon restarts.
package reconcile

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
)

const firstDelay, longestDelay = time.Second, time.Minute

// Reconciler runs the retries of one daemon. What is left when it closes, the next daemon sweeps at its start.
type Reconciler struct {
	lifetime context.Context
	end      context.CancelFunc

	mu      sync.Mutex
	retries sync.WaitGroup
}

// New returns one that has nothing to retry.
func New() *Reconciler {
	r := &Reconciler{}
	r.lifetime, r.end = context.WithCancel(context.Background())
	return r
}

// Do runs a clean-up, even if ctx has ended, and returns its error. After an error it goes on trying in the background.
// The clean-up must be safe to repeat.
func (r *Reconciler) Do(ctx context.Context, what string, cleanUp func(context.Context) error) error {
	ctx = context.WithoutCancel(ctx)
	err := cleanUp(ctx)
	if err == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.lifetime.Err() == nil {
		slog.Warn("a clean-up has failed, and is tried again until it succeeds", "what", what, "error", err)
		r.retries.Go(func() { r.retry(ctx, cleanUp) })
	}
	return err
}

func (r *Reconciler) retry(ctx context.Context, cleanUp func(context.Context) error) {
	for delay := firstDelay; ctxutil.Sleep(r.lifetime, delay) == nil; delay = min(2*delay, longestDelay) {
		if cleanUp(ctx) == nil {
			return
		}
	}
}

// Close ends the retries, and waits for any that is running.
func (r *Reconciler) Close() {
	r.mu.Lock()
	r.end()
	r.mu.Unlock()
	r.retries.Wait()
}
