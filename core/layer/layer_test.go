package layer

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

func finishedLayer(t *testing.T) *Layer {
	t.Helper()
	dir := t.TempDir()
	for _, part := range Parts {
		require.NoError(t, os.WriteFile(filepath.Join(dir, string(part)), []byte("0123456789"), 0o600))
	}
	l, err := Finish(dir, []Extent{{2, 3}}, nil)
	require.NoError(t, err)
	return l
}

func TestPersistRecordsTheDocumentedHashes(t *testing.T) {
	finished := finishedLayer(t)
	reopened, err := Open(finished.Dir)
	require.NoError(t, err)
	assert.Equal(t, finished, reopened)

	persisted, err := finished.Persist()
	require.NoError(t, err)
	assert.True(t, persisted.Persisted())
	assert.False(t, finished.Persisted(), "others may be reading the original")
	hashed := "\x02\x00\x00\x00\x00\x00\x00\x00" + "\x03\x00\x00\x00\x00\x00\x00\x00" + "234"
	assert.Equal(t, fmt.Sprintf("%x", sha256.Sum256([]byte(hashed))), persisted.Parts[Memory].SHA256)
	assert.Equal(t, fmt.Sprintf("%x", sha256.Sum256(nil)), persisted.Parts[Disk].SHA256)

	reopened, err = Open(finished.Dir)
	require.NoError(t, err)
	assert.Equal(t, persisted, reopened)
}

func TestPersistDoesNotBlessLaterDamage(t *testing.T) {
	persisted, err := finishedLayer(t).Persist()
	require.NoError(t, err)
	recorded := persisted.Parts[Memory].SHA256
	require.NoError(t, os.WriteFile(persisted.Path(Memory), []byte("012x456789"), 0o600))
	again, err := persisted.Persist()
	require.NoError(t, err)
	assert.Equal(t, recorded, again.Parts[Memory].SHA256)
	actual, err := again.Hash(Memory)
	require.NoError(t, err)
	assert.NotEqual(t, recorded, actual)
}

func TestAFailedPersistLeavesTheLayerUnmarked(t *testing.T) {
	l := finishedLayer(t)
	require.NoError(t, os.Rename(l.Path(Disk), l.Path("away")))
	_, err := l.Persist()
	require.ErrorIs(t, err, os.ErrNotExist)
	require.NoError(t, os.Rename(l.Path("away"), l.Path(Disk)))
	reopened, err := Open(l.Dir)
	require.NoError(t, err)
	assert.Equal(t, l, reopened)
}

func TestFinishRefusesExtentsBeyondTheFile(t *testing.T) {
	_, err := Finish(finishedLayer(t).Dir, nil, []Extent{{8, 3}})
	assert.ErrorContains(t, err, "out of range")
}

func TestOpenRefusesADamagedIndex(t *testing.T) {
	index := func(memory string) string {
		return `{"format":1,"parts":{"disk":{"size":10},"memory":` + memory + `}}`
	}
	extents := func(list string) string { return index(`{"size":10,"extents":[` + list + `]}`) }
	dir := finishedLayer(t).Dir
	open := func(text string) error {
		require.NoError(t, os.WriteFile(filepath.Join(dir, IndexFile), []byte(text), 0o600))
		_, err := Open(dir)
		return err
	}
	require.NoError(t, open(extents("[0,5],[5,5]")))
	for name, text := range map[string]string{
		"empty":           "",
		"cut":             extents("[0,5]")[:40],
		"no parts":        `{"format":1}`,
		"another size":    index(`{"size":11}`),
		"half an extent":  extents("[0]"),
		"negative offset": extents("[-1,5]"),
		"no length":       extents("[0,0]"),
		"overlapping":     extents("[0,5],[4,2]"),
		"unsorted":        extents("[5,1],[0,1]"),
		"past the end":    extents("[5,6]"),
		"overflowing":     extents("[9223372036854775807,2]"),
	} {
		assert.ErrorContains(t, open(text), "is damaged", name)
	}
	assert.ErrorIs(t, open(`{"format":2,"parts":{}}`), errdefs.Unsupported)
}

func TestOpenTellsAMissingLayerFromAMissingPart(t *testing.T) {
	_, err := Open(t.TempDir())
	require.ErrorIs(t, err, errdefs.NotFound)
	l := finishedLayer(t)
	require.NoError(t, os.Remove(l.Path(Disk)))
	_, err = Open(l.Dir)
	assert.ErrorContains(t, err, "is damaged")
}

func TestOnlyALayerWithNoStrayDataStandsAlone(t *testing.T) {
	l := finishedLayer(t)
	assert.False(t, l.StandsAlone(Memory))
	whole, err := Finish(l.Dir, []Extent{{0, 10}}, nil)
	require.NoError(t, err)
	assert.True(t, whole.StandsAlone(Memory))
}

func TestTheCacheKeepsALayerUntilItIsForgotten(t *testing.T) {
	var cache Cache
	l := finishedLayer(t)
	_, err := cache.Chain(l.Dir)
	require.NoError(t, err)
	require.NoError(t, os.RemoveAll(l.Dir))
	chain, err := cache.Chain(l.Dir)
	require.NoError(t, err)
	assert.Equal(t, Chain{l}, chain)
	cache.Forget(l.Dir)
	_, err = cache.Chain(l.Dir)
	assert.ErrorIs(t, err, errdefs.NotFound)
}
