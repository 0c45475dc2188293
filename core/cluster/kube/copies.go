package kube

import "sync"

// copies never goes back in time, in whatever order replies and the watch's events come.
type copies[T any] struct {
	mu    sync.RWMutex
	byKey map[string]copied[T]
	// complete is the version up to which every change is in byKey.
	complete uint64
}

// copied has no value from when a record was found missing until the watch says the same.
type copied[T any] struct {
	version uint64
	value   *T
}

func (c *copies[T]) get(key string) *T {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.byKey[key].value
}

func (c *copies[T]) versionOf(key string) uint64 {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.byKey[key].version
}

func (c *copies[T]) completeTo() uint64 {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.complete
}

func (c *copies[T]) all() map[string]*T {
	c.mu.RLock()
	defer c.mu.RUnlock()
	all := make(map[string]*T, len(c.byKey))
	for key, each := range c.byKey {
		if each.value != nil {
			all[key] = each.value
		}
	}
	return all
}

func (c *copies[T]) put(key string, version uint64, value *T) (changed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.putLocked(key, copied[T]{version, value})
}

func (c *copies[T]) putLocked(key string, next copied[T]) bool {
	if next.version <= max(c.complete, c.byKey[key].version) {
		return false
	} else if c.byKey == nil {
		c.byKey = map[string]copied[T]{}
	}
	c.byKey[key] = next
	return true
}

// bury notes that a record was deleted at some time after a version.
func (c *copies[T]) bury(key string, after uint64) (changed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if changed = c.byKey[key].value != nil && c.byKey[key].version <= after; changed {
		c.byKey[key] = copied[T]{version: after}
	}
	return changed
}

// remove is for the watch's event, after which no older reply is taken.
func (c *copies[T]) remove(key string, version uint64) (changed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.complete = max(c.complete, version)
	return c.removeLocked(key, version)
}

func (c *copies[T]) removeLocked(key string, version uint64) bool {
	old := c.byKey[key]
	if old.version > version {
		return false
	}
	delete(c.byKey, key)
	return old.value != nil
}

func (c *copies[T]) advance(version uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.complete = max(c.complete, version)
}

func (c *copies[T]) replace(listed map[string]copied[T], version uint64) (changed []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key := range c.byKey {
		if _, exists := listed[key]; !exists && c.removeLocked(key, version) {
			changed = append(changed, key)
		}
	}
	for key, each := range listed {
		if c.putLocked(key, each) {
			changed = append(changed, key)
		}
	}
	c.complete = max(c.complete, version)
	return changed
}

func (c *copies[T]) forgetVersions() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.complete = 0
	for key, each := range c.byKey {
		c.byKey[key] = copied[T]{value: each.value}
	}
}
