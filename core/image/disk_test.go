package image

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

func TestDiskIsSoundAndAlmostUnallocated(t *testing.T) {
	t.Setenv("PATH", "")
	t.Setenv("MKE2FS_CONFIG", writeTemp(t, []byte("[broken")))
	for _, sizeMiB := range []int64{minDiskMiB, 129, 10 << 10, 100 << 10} {
		path := filepath.Join(t.TempDir(), "disk")
		require.NoError(t, FormatDisk(t.Context(), path, sizeMiB))
		assert.Less(t, allocatedBytes(t, path), max(512<<10, sizeMiB*8))
		e2fs(t, "e2fsck", "-fn", path)
		header := e2fs(t, "dumpe2fs", "-h", path)
		assert.Contains(t, header, "has_journal")
		assert.Regexp(t, `Reserved block count: +0\n`, header)
		if sizeMiB > 1024 {
			assert.Regexp(t, fmt.Sprintf(`Block count: +%d\n`, sizeMiB*256), header)
		}
		assert.Regexp(t, `User: +0 +Group: +0`, e2fs(t, "debugfs", "-R", "stat /", path))
	}
}

func TestFormatDiskDestroysAndLeavesNothing(t *testing.T) {
	existing := writeTemp(t, []byte("precious"))
	assert.ErrorIs(t, FormatDisk(t.Context(), existing, 64), errdefs.Conflict)
	assert.Equal(t, "precious", string(readFile(t, existing)))

	path := filepath.Join(t.TempDir(), "disk")
	for _, sizeMiB := range []int64{-1, minDiskMiB - 1, maxDiskMiB + 1} {
		assert.ErrorIs(t, FormatDisk(t.Context(), path, sizeMiB), errdefs.Invalid)
	}
	writeScript(t, filepath.Join(fakeHost(t), "mkfs.ext4"), "echo 'No space left on device'; exit 1")
	assert.ErrorIs(t, FormatDisk(t.Context(), path, 64), errdefs.DiskFull)
	assert.NoFileExists(t, path)
}
