package files

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/plugins/storage/internal/storagetest"
)

func TestConformanceWithReflinks(t *testing.T) {
	spec := conformance.Self(t)
	spec.DataDir = storagetest.XFS(t)
	conformance.Storage(t, spec)
}

func TestReflinksShareBlocks(t *testing.T) {
	const size = 32 << 20
	spec, ctx := conformance.Self(t), t.Context()
	spec.DataDir = storagetest.XFS(t)
	client, process, err := storage.Kind.Start(spec)
	require.NoError(t, err)
	defer process.Close()
	info, err := client.Probe(ctx, &storage.ProbeRequest{})
	require.NoError(t, err)
	require.True(t, info.GetSharesBlocks())

	content := bytes.Repeat([]byte{'b'}, size)
	storagetest.AddLayer(t, client, spec.DataDir, "base", size, content, 0)
	storagetest.AddLayer(t, client, spec.DataDir, "top", size, content[:4096], 4096)
	chain := []string{"base", "top"}
	_, err = client.PersistLayers(ctx, &storage.Chain{Layers: chain})
	require.NoError(t, err)
	before := freeBytes(t, spec.DataDir)

	disk, err := client.CreateDisk(ctx, &storage.CreateDiskRequest{Id: "child", Chain: chain})
	require.NoError(t, err)
	seal, exported := &storage.Seal{Id: "child", Seal: "one"}, filepath.Join(spec.DataDir, "exported")
	_, err = client.SealDisk(ctx, seal)
	require.NoError(t, err)
	_, err = client.ExportSeal(ctx, &storage.ExportSealRequest{Seal: seal, Path: exported})
	require.NoError(t, err)
	view, err := client.ViewMemory(ctx, &storage.ViewMemoryRequest{Chain: chain, File: true})
	require.NoError(t, err)

	for _, path := range []string{disk.GetPath(), exported, view.GetFile()} {
		require.NoError(t, fsutil.Sync(path))
		copied, err := os.ReadFile(path)
		require.NoError(t, err)
		require.True(t, bytes.Equal(content, copied), path)
	}
	require.Less(t, before-freeBytes(t, spec.DataDir), int64(size/8), "three copies took space of their own")
}

func freeBytes(t *testing.T, dir string) int64 {
	var stats unix.Statfs_t
	require.NoError(t, unix.Statfs(dir, &stats))
	return int64(stats.Bfree) * stats.Bsize
}
