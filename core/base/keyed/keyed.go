// Package keyed has a lock, or a value, for each of any number of keys.
package keyed

import (
	"context"
	"sync"
)

// Locks keeps nothing for a key that is free. The zero value is ready.
type Locks struct{ busy sync.Map }

// TryLock returns either unlock, or a channel that is closed when the key's holder lets go.
func (l *Locks) TryLock(key string) (unlock func(), freed <-chan struct{}) {
	mine := make(chan struct{})
	if other, busy := l.busy.LoadOrStore(key, mine); busy {
		return nil, other.(chan struct{})
	}
	return func() { l.busy.Delete(key); close(mine) }, nil
}

// Lock waits for a key, or until ctx ends.
func (l *Locks) Lock(ctx context.Context, key string) (func(), error) {
	for {
		unlock, freed := l.TryLock(key)
		if unlock != nil {
			return unlock, nil
		}
		select {
		case <-freed:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// Acquire is Lock for work that is never cancelled.
func (l *Locks) Acquire(key string) (unlock func()) {
	unlock, _ = l.Lock(context.Background(), key)
	return unlock
}

// Table is a map that is safe for concurrent use. An absent key has the zero value. The zero Table is ready.
type Table[V any] struct{ entries sync.Map }

// Get returns a key's value.
func (t *Table[V]) Get(key string) V { return typed[V](t.entries.Load(key)) }

// Put sets a key's value.
func (t *Table[V]) Put(key string, value V) { t.entries.Store(key, value) }

// Ensure returns a key's value, which is fresh if it had none.
func (t *Table[V]) Ensure(key string, fresh V) V { return typed[V](t.entries.LoadOrStore(key, fresh)) }

// Take removes a key, and returns its value.
func (t *Table[V]) Take(key string) V { return typed[V](t.entries.LoadAndDelete(key)) }

// All returns a copy.
func (t *Table[V]) All() map[string]V {
	all := map[string]V{}
	for key, value := range t.entries.Range {
		all[key.(string)] = value.(V)
	}
	return all
}

func typed[V any](entry any, _ bool) V {
	value, _ := entry.(V)
	return value
}
