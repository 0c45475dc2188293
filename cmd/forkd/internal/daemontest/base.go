package daemontest

import (
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/engine/enginetest"
	"github.com/forkd/forkd/core/layer"
)

// sparseFile is a file of a data directory. Its parts are by offset.
type sparseFile struct {
	name  string
	size  int64
	parts map[int64][]byte
}

// base is the snapshot Base. The first test builds it for all, since a build takes longer than most tests.
var base struct {
	sync.Mutex
	files []sparseFile
}

func installBase(t testing.TB, dataDir string) {
	for _, saved := range baseFiles(t) {
		path := filepath.Join(dataDir, saved.name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, layer.Create(path, saved.size, func(file *os.File) error {
			for offset, data := range saved.parts {
				if _, err := file.WriteAt(data, offset); err != nil {
					return err
				}
			}
			return nil
		}))
	}
}

func baseFiles(t testing.TB) []sparseFile {
	base.Lock()
	defer base.Unlock()
	if base.files != nil {
		return base.files
	}
	d := &Daemon{Host: enginetest.NewHost(t), t: t}
	d.StartDaemon()
	defer d.Shutdown()
	_, err := d.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: Base})
	require.NoError(t, err)
	_, err = d.ShareSnapshot(t.Context(), Base, true)
	require.NoError(t, err)
	d.Shutdown()
	var files []sparseFile
	for _, dir := range []string{"assets", "blobs", "layers", "snapshots"} {
		require.NoError(t, fs.WalkDir(os.DirFS(d.Config.DataDir), dir, func(name string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				files = append(files, readSparse(t, d.Config.DataDir, name))
			}
			return err
		}))
	}
	base.files = files
	return files
}

func readSparse(t testing.TB, dataDir, name string) sparseFile {
	file, err := os.Open(filepath.Join(dataDir, name))
	require.NoError(t, err)
	defer file.Close()
	info, err := file.Stat()
	require.NoError(t, err)
	extents, err := layer.DataExtents(file)
	require.NoError(t, err)
	saved := sparseFile{name, info.Size(), map[int64][]byte{}}
	for _, extent := range extents {
		saved.parts[extent.Offset] = make([]byte, extent.Length)
		_, err := file.ReadAt(saved.parts[extent.Offset], extent.Offset)
		require.NoError(t, err)
	}
	return saved
}
