package image

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzKernel(f *testing.F) {
	for _, format := range []string{"gzip", "xz", "zstd", "lz4"} {
		f.Add(fakeBzImage(compress(f, format, fakeELF), len(fakeELF)))
	}
	f.Fuzz(func(t *testing.T, bzImage []byte) {
		if kernel, err := extractELF(bzImage); err == nil {
			require.True(t, isELF(kernel))
			require.LessOrEqual(t, len(kernel), maxKernelBytes)
		}
	})
}
