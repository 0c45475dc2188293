// Package keyed has a lock for each of any number of keys.
package keyed

import (
	"context"
	"sync"
)

// Locks keeps nothing for a key that is free. The zero value is ready.
type Locks struct{ busy sync.Map }

// Lock waits for a key, or until ctx ends.
func (l *Locks) Lock(ctx context.Context, key string) (unlock func(), err error) {
	for mine := make(chan struct{}); ; {
		other, busy := l.busy.LoadOrStore(key, mine)
		if !busy {
			return func() { l.busy.Delete(key); close(mine) }, nil
		}
		select {
		case <-other.(chan struct{}):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}
