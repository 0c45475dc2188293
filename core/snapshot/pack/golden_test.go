package pack

import (
	"bytes"
	"io"
	"os"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
)

const goldenPack = "testdata/format-1.pack"

func TestAPackOfFormatOneOpens(t *testing.T) {
	got, err := unpack(t, bytes.NewReader(readFile(t, goldenPack)))
	require.NoError(t, err)
	requireSame(t, sample(t), got)
}

// FuzzPack changes the archive, since a change to the compressed form would seldom get past zstd.
func FuzzPack(f *testing.F) {
	file, err := os.Open(goldenPack)
	require.NoError(f, err)
	defer file.Close()
	decoder, err := zstd.NewReader(file)
	require.NoError(f, err)
	defer decoder.Close()
	archive, err := io.ReadAll(decoder)
	require.NoError(f, err)
	f.Add(archive)
	f.Fuzz(func(t *testing.T, archive []byte) {
		got, err := unpack(t, bytes.NewReader(compress(t, archive)))
		if err != nil {
			require.NotEqual(t, errdefs.Internal, errdefs.ClassOf(err), err)
		}
		for _, l := range got.Layers {
			for _, part := range layer.Parts {
				hash, err := l.Hash(part)
				require.NoError(t, err)
				require.Equal(t, l.Parts[part].SHA256, hash)
			}
		}
	})
}
