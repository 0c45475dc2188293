package remote

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/fsutil"
	"github.com/forkd/forkd/core/layer"
)

// maxCached bounds the number of files too, since each transfer lists them.
const maxCached = 4096

// Cache keeps the files of pulls that broke off, and the indexes of files that were sent. Losing any of it costs only time.
type Cache struct {
	Dir string
	// Limit is the most bytes that it keeps between transfers.
	Limit int64

	mu    sync.Mutex
	inUse map[string]chan struct{}
}

func (c *Cache) indexPath(content layer.Content) string {
	return filepath.Join(c.Dir, fmt.Sprintf("index-%s-%d", content.SHA256, content.Size))
}

func (c *Cache) index(content layer.Content) []byte {
	path := c.indexPath(content)
	_ = os.Chtimes(path, time.Time{}, time.Now())
	packed, _ := os.ReadFile(path)
	return packed
}

func (c *Cache) keepIndex(content layer.Content, packed []byte) {
	if os.MkdirAll(c.Dir, 0o700) == nil {
		_ = fsutil.WriteFile(c.indexPath(content), packed, 0o600)
	}
}

// partial returns a file's place, which is the caller's alone until release.
func (c *Cache) partial(ctx context.Context, hash string) (path string, release func(), err error) {
	name := "partial-" + hash
	c.mu.Lock()
	for c.inUse[name] != nil {
		released := c.inUse[name]
		c.mu.Unlock()
		select {
		case <-released:
		case <-ctx.Done():
			return "", nil, context.Cause(ctx)
		}
		c.mu.Lock()
	}
	defer c.mu.Unlock()
	if err := os.MkdirAll(c.Dir, 0o700); err != nil {
		return "", nil, err
	} else if c.inUse == nil {
		c.inUse = map[string]chan struct{}{}
	}
	c.inUse[name] = make(chan struct{})
	return filepath.Join(c.Dir, name), func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		close(c.inUse[name])
		delete(c.inUse, name)
	}, nil
}

// Trim removes the files that were used longest ago, until the rest are within the limit.
func (c *Cache) Trim() {
	c.mu.Lock()
	defer c.mu.Unlock()
	entries, _ := os.ReadDir(c.Dir)
	var files []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && c.inUse[entry.Name()] == nil {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	var kept int64
	for i, info := range files {
		path := filepath.Join(c.Dir, info.Name())
		if size := fsutil.Allocated(path); i < maxCached && kept+size <= c.Limit {
			kept += size
		} else {
			_ = os.Remove(path)
		}
	}
}
