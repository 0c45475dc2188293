package image

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
)

const pageSize = 4096

func allocatedBytes(t *testing.T, path string) int64 {
	t.Helper()
	var stat syscall.Stat_t
	require.NoError(t, syscall.Stat(path, &stat))
	return stat.Blocks * 512
}

func TestImportKeepsEveryByte(t *testing.T) {
	store, source := newStore(t), filepath.Join(t.TempDir(), "source")
	rapid.Check(t, func(r *rapid.T) {
		data := make([]byte, rapid.IntRange(0, 300).Draw(r, "pages")*pageSize+rapid.IntRange(0, 5).Draw(r, "tail"))
		if len(data) > 0 {
			for _, fromEnd := range rapid.SliceOfN(rapid.IntRange(1, len(data)), 0, 8).Draw(r, "marks") {
				data[len(data)-fromEnd] = 1
			}
		}
		require.NoError(r, os.WriteFile(source, data, 0o600))
		digest, err := store.Import(t.Context(), source)
		require.NoError(r, err)
		want := fmt.Sprintf("sha256:%x", sha256.Sum256(data))
		require.Equal(r, want, string(digest))
		require.Equal(r, want, fmt.Sprintf("sha256:%x", sha256.Sum256(readFile(t, store.Path(digest)))))
	})
}

func TestImportIsSparseReadOnlyAndStoredOnce(t *testing.T) {
	store, source := newStore(t), writeTemp(t, append(make([]byte, 8<<20), 1))
	digest, err := store.Import(t.Context(), source)
	require.NoError(t, err)
	first, err := os.Stat(store.Path(digest))
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o444), first.Mode())
	assert.Less(t, allocatedBytes(t, store.Path(digest)), int64(1<<20))

	_, err = store.Import(t.Context(), source)
	require.NoError(t, err)
	second, err := os.Stat(store.Path(digest))
	require.NoError(t, err)
	assert.True(t, os.SameFile(first, second))
	assert.Len(t, namesIn(t, store.blobs), 1)
}

func TestImportRefusesAllButRegularFiles(t *testing.T) {
	store, dir := newStore(t), t.TempDir()
	pipe := filepath.Join(dir, "pipe")
	require.NoError(t, syscall.Mkfifo(pipe, 0o600))
	for _, path := range []string{filepath.Join(dir, "missing"), dir, pipe} {
		_, err := store.Import(t.Context(), path)
		assert.ErrorIs(t, err, errdefs.Invalid)
		assert.ErrorContains(t, err, path)
	}
}

func TestCancelledImportLeavesNothing(t *testing.T) {
	store := newStore(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := store.Import(ctx, writeTemp(t, []byte("data")))
	assert.ErrorIs(t, err, context.Canceled)
	assert.Empty(t, namesIn(t, store.blobs))
}

func TestMalformedDigestsHaveNoPath(t *testing.T) {
	store := newStore(t)
	for _, digest := range []Digest{"", "sha256:", "sha256:../token", Digest(strings.Repeat("a", 64)), Digest("sha256:" + strings.Repeat("A", 64))} {
		assert.ErrorIs(t, digest.Validate(), errdefs.Invalid)
		assert.Empty(t, store.Path(digest))
	}
}

func TestLinkedStoreWorksWithoutTools(t *testing.T) {
	original, kernel := storeWithKernel(t)
	linked := newStore(t)
	for from, to := range map[string]string{original.blobs: linked.blobs, original.assets: linked.assets} {
		for _, name := range namesIn(t, from) {
			require.NoError(t, os.Link(filepath.Join(from, name), filepath.Join(to, name)))
		}
		require.NoError(t, os.RemoveAll(from))
	}
	fakeHost(t)
	got, err := linked.EnsureKernel(t.Context(), Options{})
	require.NoError(t, err)
	assert.Equal(t, kernel, got)
	_, err = linked.Initramfs(t.Context(), got, writeTemp(t, []byte("agent")), []string{"ring"})
	assert.NoError(t, err)
}

func TestPruneKeepsOnlyWhatIsNamed(t *testing.T) {
	store, kernel := storeWithKernel(t)
	kept, err := store.Initramfs(t.Context(), kernel, writeTemp(t, []byte("new agent")), nil)
	require.NoError(t, err)
	blobs, assets := namesIn(t, store.blobs), namesIn(t, store.assets)

	_, err = store.Initramfs(t.Context(), kernel, writeTemp(t, []byte("old agent")), nil)
	require.NoError(t, err)
	oldRoot, err := store.Import(t.Context(), writeTemp(t, []byte("old image")))
	require.NoError(t, err)
	require.NoError(t, store.writeRecord(recordName("python", "an old recipe"), record{Image: &Image{Root: oldRoot}}))
	require.NoError(t, os.WriteFile(filepath.Join(store.blobs, stagingPrefix+"1"), nil, 0o600))

	require.NoError(t, store.Prune(t.Context(), []Digest{kept}))
	assert.Equal(t, blobs, namesIn(t, store.blobs))
	assert.Equal(t, assets, namesIn(t, store.assets))
}

func TestPruneStandsAsideForBuildsAndImports(t *testing.T) {
	store := newStore(t)
	digest, err := store.Import(t.Context(), writeTemp(t, []byte("not yet recorded")))
	require.NoError(t, err)
	for _, lock := range []func() (*os.File, error){
		func() (*os.File, error) { return fsutil.TryLock(store.assets) },
		store.lockForWriting,
	} {
		held, err := lock()
		require.NoError(t, err)
		require.NoError(t, store.Prune(t.Context(), nil))
		assert.FileExists(t, store.Path(digest))
		require.NoError(t, held.Close())
	}
	require.NoError(t, store.Prune(t.Context(), nil))
	assert.NoFileExists(t, store.Path(digest))
}

func TestImageWithPackagesIsBuiltOnceAndKeptIfStocked(t *testing.T) {
	store, calls := newStore(t), fakeMmdebstrap(t, emit(t, tarball(t, fileEntry("a", nil))))
	builds := func(opts Options, packages ...string) int {
		_, err := store.EnsurePythonImage(t.Context(), opts, packages...)
		require.NoError(t, err)
		return strings.Count(string(readFile(t, calls)), "less,jq,zip ")
	}
	assert.Equal(t, 1, builds(Options{}, "zip", "jq"))
	assert.Equal(t, 1, builds(Options{}, "jq", "zip", "jq"))
	require.NoError(t, store.Prune(t.Context(), nil))
	assert.Equal(t, 2, builds(Options{}, "jq", "zip"))

	require.NoError(t, store.Stock(t.Context(), Options{}, "jq", "zip"))
	assert.Equal(t, 3, builds(Options{Refresh: true}, "jq", "zip"))
	require.NoError(t, store.Prune(t.Context(), nil))
	assert.Equal(t, 3, builds(Options{}, "jq", "zip"))

	stocked, err := store.EnsurePythonImage(t.Context(), Options{}, "jq", "zip")
	require.NoError(t, err)
	require.NoError(t, store.Unstock(stocked.Root))
	require.NoError(t, store.Prune(t.Context(), nil))
	assert.False(t, store.Has(stocked.Root), "once a snapshot has had it, it goes with the last one")
}
