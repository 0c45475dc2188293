package layer

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzIndex(f *testing.F) {
	const size = 100
	dir := f.TempDir()
	for _, part := range Parts {
		require.NoError(f, os.WriteFile(filepath.Join(dir, string(part)), make([]byte, size), 0o600))
	}
	_, err := Finish(dir, []Extent{{Offset: 0, Length: 10}, {Offset: 90, Length: 10}}, []Extent{{Offset: 5, Length: 1}})
	require.NoError(f, err)
	index, err := os.ReadFile(filepath.Join(dir, IndexFile))
	require.NoError(f, err)
	f.Add(index)
	f.Fuzz(func(t *testing.T, index []byte) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, IndexFile), index, 0o600))
		l, err := Open(dir)
		if err != nil {
			return
		}
		for _, part := range Parts {
			var covered int64
			for _, extent := range l.Parts[part].Extents {
				covered += extent.Length
			}
			require.LessOrEqual(t, covered, int64(size))
			_, err := l.Hash(part)
			require.NoError(t, err, "every extent is inside the file")
		}
	})
}
