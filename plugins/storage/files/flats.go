package files

import (
	"cmp"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/layer"
)

const (
	maxFlats = 8
	// flatGrace is how long the contract lets a view wait to be opened.
	flatGrace = time.Minute
)

// flatCache holds the flattened memory of the chains used last. A file that a
// VMM maps can be evicted: its blocks stay until that VMM ends.
type flatCache struct {
	dir   string
	limit int
	grace time.Duration
	locks keyed.Locks
	// cleared drops the files of an earlier run, which were never synced.
	cleared sync.Once

	mu       sync.Mutex
	lastUsed map[string]time.Time
}

func (c *flatCache) Find(top string) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, cached := c.lastUsed[top]; !cached {
		return ""
	}
	c.lastUsed[top] = time.Now()
	return filepath.Join(c.dir, top)
}

func (c *flatCache) Make(top string, chain layer.Chain) (string, error) {
	c.cleared.Do(c.clear)
	defer c.locks.Acquire(top)()
	path := filepath.Join(c.dir, top)
	if err := createOnce(path, func(path string) error { return chain.Flatten(layer.Memory, path) }); err != nil {
		return "", err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastUsed[top] = time.Now()
	c.evict()
	return path, nil
}

func (c *flatCache) clear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastUsed = map[string]time.Time{}
	names, _ := fsutil.Names(c.dir)
	for _, name := range names {
		_ = os.Remove(filepath.Join(c.dir, name))
	}
}

// evict needs the lock. If all are too young to go, it comes back later.
func (c *flatCache) evict() {
	oldestFirst := slices.SortedFunc(maps.Keys(c.lastUsed), func(a, b string) int { return cmp.Or(c.lastUsed[a].Compare(c.lastUsed[b]), cmp.Compare(a, b)) })
	for _, top := range oldestFirst[:max(0, len(oldestFirst)-c.limit)] {
		if wait := c.grace - time.Since(c.lastUsed[top]); wait > 0 {
			time.AfterFunc(wait, func() {
				c.mu.Lock()
				defer c.mu.Unlock()
				c.evict()
			})
			return
		}
		delete(c.lastUsed, top)
		_ = os.Remove(filepath.Join(c.dir, top))
	}
}

func (c *flatCache) remove(top string) error {
	defer c.locks.Acquire(top)()
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.lastUsed, top)
	path := filepath.Join(c.dir, top)
	return errors.Join(os.RemoveAll(path), os.RemoveAll(path+partial))
}
