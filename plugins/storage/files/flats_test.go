package files

import (
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/layer"
)

func TestFlatCacheKeepsThoseUsedLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cache := &flatCache{dir: t.TempDir(), limit: 2, grace: time.Minute}
		chain := layer.Chain{{Parts: map[layer.Part]layer.Content{layer.Memory: {Size: 4096}}}}
		makeFlat := func(top string) {
			path, err := cache.Make(top, chain)
			require.NoError(t, err)
			require.Equal(t, path, cache.Find(top))
			time.Sleep(time.Second)
		}
		requireFiles := func(want ...string) {
			t.Helper()
			synctest.Wait()
			names, err := fsutil.Names(cache.dir)
			require.NoError(t, err)
			require.Equal(t, want, names)
		}

		require.NoError(t, os.WriteFile(filepath.Join(cache.dir, "of-an-earlier-run"), nil, 0o600))
		require.Empty(t, cache.Find("of-an-earlier-run"))
		makeFlat("a")
		makeFlat("b")
		makeFlat("c")
		requireFiles("a", "b", "c") // each may still be waiting to be opened

		cache.Find("a")
		time.Sleep(2 * cache.grace)
		requireFiles("a", "c")
		require.Empty(t, cache.Find("b"))

		makeFlat("d")
		requireFiles("a", "d")
		require.NoError(t, cache.remove("a"))
		requireFiles("d")
	})
}
