package layer

import "sync"

// maxCached bounds a Cache. Past it the cache starts again, which only costs some reading.
const maxCached = 4096

// Cache spares a deep chain the reading of every index at every use. The zero value is ready.
type Cache struct {
	mu    sync.Mutex
	byDir map[string]*Layer
}

// Chain opens the layers in the given directories. They must not be changed.
func (c *Cache) Chain(dirs ...string) (Chain, error) {
	chain := make(Chain, len(dirs))
	for i, dir := range dirs {
		c.mu.Lock()
		chain[i] = c.byDir[dir]
		c.mu.Unlock()
		if chain[i] == nil {
			var err error
			if chain[i], err = Open(dir); err != nil {
				return nil, err
			}
			c.Put(chain[i])
		}
	}
	return chain, nil
}

// Put remembers a layer in place of what was known of its directory.
func (c *Cache) Put(l *Layer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byDir == nil || len(c.byDir) >= maxCached {
		c.byDir = map[string]*Layer{}
	}
	c.byDir[l.Dir] = l
}

// Forget is for a directory that was removed.
func (c *Cache) Forget(dir string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.byDir, dir)
}
