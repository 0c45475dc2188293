package transfer

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/layer"
)

// maxCached bounds the number of files too, since each transfer lists them.
const maxCached = 4096

// Cache keeps the files of pulls that broke off, and the indexes of files that were sent. Losing any of it costs only time.
type Cache struct {
	Dir string
	// Limit is the most bytes that it keeps between transfers.
	Limit int64

	inUse keyed.Locks
	// whole has the files of which a store was seen to have every chunk, by its last collection and their index.
	whole sync.Map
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
	if err = os.MkdirAll(c.Dir, 0o700); err == nil {
		release, err = c.inUse.Lock(ctx, name)
	}
	return filepath.Join(c.Dir, name), release, err
}

// Trim removes the files that were used longest ago, until the rest are within the limit.
func (c *Cache) Trim() { c.trimTo(c.Limit) }

// Clear removes all that no transfer is using.
func (c *Cache) Clear() { c.trimTo(-1) }

func (c *Cache) trimTo(limit int64) {
	entries, _ := os.ReadDir(c.Dir)
	var files []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	var kept int64
	for i, info := range files {
		path := filepath.Join(c.Dir, info.Name())
		if size := fsutil.Allocated(path); i < maxCached && kept+size <= limit {
			kept += size
		} else if release, _ := c.inUse.TryLock(info.Name()); release != nil {
			_ = os.Remove(path)
			release()
		}
	}
}
