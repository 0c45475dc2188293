package layers

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/plugins/storage/internal/storagetest"
)

func TestExportLinksOnlyWhatWasWrittenSinceTheRebase(t *testing.T) {
	const size = 1 << 40
	h := startHost(t, t.TempDir())
	h.addLayer("base", size, "b", 0)
	disk := h.openDisk("vm", "base")
	writePage(t, disk, "1", size-page)
	_, err := disk.WriteAt(pageOf("x"), size-1)
	require.ErrorIs(t, err, unix.EFBIG)
	require.Error(t, disk.Truncate(0))

	file, exported := h.export("one")
	require.True(t, exported.GetExact())
	require.Equal(t, []layer.Extent{{Offset: size - page, Length: page}}, memory.DecodeExtents(exported.GetExtents()))
	var stat unix.Stat_t
	require.NoError(t, unix.Stat(file.Name(), &stat))
	require.EqualValues(t, 2, stat.Nlink)

	h.addLayer("small", page, "s", 0)
	h.addLayer("one", size, "1", size-page)
	rebase := &storage.RebaseRequest{Seal: &storage.Seal{Id: "vm", Seal: "one"}, Chain: []string{"small"}}
	_, err = h.RebaseDisk(t.Context(), rebase)
	require.ErrorIs(t, err, errdefs.Invalid)
	rebase.Chain = []string{"base", "one"}
	_, err = h.RebaseDisk(t.Context(), rebase)
	require.NoError(t, err)
	require.NoError(t, unix.Stat(file.Name(), &stat))
	require.EqualValues(t, 1, stat.Nlink, "the disk kept the sealed overlay")

	writePage(t, disk, "2", page)
	_, exported = h.export("two")
	require.Equal(t, []layer.Extent{{Offset: page, Length: page}}, memory.DecodeExtents(exported.GetExtents()))
}

func TestDisksOnOneChainShareItsFiles(t *testing.T) {
	const depth, children = 20, 200
	h := startHost(t, t.TempDir())
	var chain []string
	for i := range depth {
		chain = append(chain, fmt.Sprint("layer", i))
		h.addLayer(chain[i], depth*page, "l", int64(i)*page)
	}
	descriptors := fmt.Sprintf("/proc/%d/fd", h.helperPid())
	openLayers := func() (count int) {
		names, err := fsutil.Names(descriptors)
		require.NoError(t, err)
		for _, name := range names {
			if target, _ := os.Readlink(filepath.Join(descriptors, name)); filepath.Base(target) == string(layer.Disk) {
				count++
			}
		}
		return count
	}
	for i := range children {
		requirePage(t, h.openDisk(fmt.Sprint("child", i), chain...), "l", int64(i%depth)*page)
	}
	require.Equal(t, depth, openLayers())
	for i := range children {
		_, err := h.ReleaseDisk(t.Context(), &storage.Instance{Id: fmt.Sprint("child", i)})
		require.NoError(t, err)
	}
	require.Zero(t, openLayers())
}

func TestFullHostFailsWritesUntilThereIsRoom(t *testing.T) {
	h := startHost(t, storagetest.Small(t, "1m"))
	h.addLayer("base", 4<<20, "b", 3<<20)
	ballast := filepath.Join(h.spec.DataDir, "ballast")
	require.NoError(t, os.WriteFile(ballast, make([]byte, 256<<10), 0o600))
	disk := h.openDisk("vm", "base")
	_, err := disk.WriteAt(make([]byte, 2<<20), 0)
	require.ErrorIs(t, err, unix.ENOSPC)
	_, err = disk.WriteAt(pageOf("x"), 3<<20)
	require.ErrorIs(t, err, unix.ENOSPC)
	requirePage(t, disk, "b", 3<<20)
	_, err = h.CreateDisk(t.Context(), &storage.CreateDiskRequest{Id: "second", Chain: []string{"base"}})
	require.ErrorIs(t, err, errdefs.DiskFull)
	require.NoDirExists(t, filepath.Join(h.spec.DataDir, "disks", "second"))

	require.NoError(t, os.Remove(ballast))
	writePage(t, disk, "w", 3<<20)
	require.NoError(t, disk.Sync())
	requirePage(t, disk, "w", 3<<20)
}
