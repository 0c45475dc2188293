package keyed

import "sync"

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
