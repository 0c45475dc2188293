package image

import (
	"crypto/sha256"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

func TestAdoptMovesAFileInAndKeepsAnOlderCopy(t *testing.T) {
	store, data := newStore(t), []byte("kernel")
	sum := sha256.Sum256(data)
	digest := digestOf(sum[:])
	require.False(t, store.Has(digest))

	first := writeTemp(t, data)
	original, err := os.Stat(first)
	require.NoError(t, err)
	for _, path := range []string{first, writeTemp(t, data)} {
		require.NoError(t, store.Adopt(path, digest))
		assert.NoFileExists(t, path)
		assert.True(t, store.Has(digest))
		blob, err := os.Stat(store.Path(digest))
		require.NoError(t, err)
		assert.True(t, os.SameFile(original, blob))
		assert.Equal(t, os.FileMode(0o444), blob.Mode())
	}
}

func TestAdoptRefusesAMalformedDigest(t *testing.T) {
	store, path := newStore(t), writeTemp(t, []byte("kernel"))
	require.ErrorIs(t, store.Adopt(path, "sha256:../token"), errdefs.Invalid)
	assert.FileExists(t, path)
	assert.False(t, store.Has("sha256:.."))
}
