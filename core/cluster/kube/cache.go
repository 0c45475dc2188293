package kube

import "sync"

// cache never goes back in time, in whatever order replies and the watch's events come.
// An informer's store is fed by its watch alone, so a node would not read its own writes from that.
type cache[T any] struct {
	mu      sync.RWMutex
	entries map[string]entry[T]
	// synced is the version up to which every change is in entries.
	synced uint64
}

// entry has no value from when a record was found missing until the watch says the same.
type entry[T any] struct {
	version uint64
	value   *T
}

func (c *cache[T]) get(key string) entry[T] {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.entries[key]
}

func (c *cache[T]) syncedTo() uint64 {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.synced
}

func (c *cache[T]) all() map[string]*T {
	c.mu.RLock()
	defer c.mu.RUnlock()
	all := make(map[string]*T, len(c.entries))
	for key, each := range c.entries {
		if each.value != nil {
			all[key] = each.value
		}
	}
	return all
}

// put takes a record, or with no value its deletion. After one from the watch, nothing older is taken for any key.
func (c *cache[T]) put(key string, next entry[T], watched bool) (changed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if changed = c.putLocked(key, next); watched {
		c.synced = max(c.synced, next.version)
	}
	return changed
}

func (c *cache[T]) putLocked(key string, next entry[T]) bool {
	old := c.entries[key]
	if next.value == nil && old.version <= next.version {
		delete(c.entries, key)
		return old.value != nil
	} else if next.version <= max(c.synced, old.version) {
		return false
	}
	c.entries[key] = next
	return true
}

// tombstone notes that a record was deleted at some time after a version.
func (c *cache[T]) tombstone(key string, after uint64) (changed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if changed = c.entries[key].value != nil && c.entries[key].version <= after; changed {
		c.entries[key] = entry[T]{version: after}
	}
	return changed
}

func (c *cache[T]) replace(listed map[string]entry[T], version uint64) (changed []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key := range c.entries {
		if _, exists := listed[key]; !exists {
			listed[key] = entry[T]{version: version}
		}
	}
	for key, each := range listed {
		if c.putLocked(key, each) {
			changed = append(changed, key)
		}
	}
	c.synced = max(c.synced, version)
	return changed
}

func (c *cache[T]) forgetVersions() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.synced = 0
	for key, each := range c.entries {
		c.entries[key] = entry[T]{value: each.value}
	}
}
