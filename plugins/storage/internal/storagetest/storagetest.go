// Package storagetest has what the tests of the storage backends share.
package storagetest

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/storage"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// AddLayer adds a layer whose memory and disk both have the given size, and data at one offset.
func AddLayer(t testing.TB, client storage.StorageClient, dataDir, id string, size int64, data []byte, offset int64) {
	t.Helper()
	staged, err := os.MkdirTemp(dataDir, "staged-")
	must(t, err)
	for _, part := range layer.Parts {
		must(t, layer.Create(filepath.Join(staged, string(part)), size, func(file *os.File) error {
			_, err := file.WriteAt(data, offset)
			return err
		}))
	}
	extents := []layer.Extent{{Offset: offset, Length: int64(len(data))}}
	_, err = layer.Finish(staged, extents, extents)
	must(t, err)
	_, err = client.AddLayer(t.Context(), &storage.AddLayerRequest{Id: id, Staged: staged})
	must(t, err)
}

// XFS returns a directory on a new file system that has reflinks, or skips the test.
func XFS(t testing.TB) string {
	const smallest = 320 << 20
	image := filepath.Join(t.TempDir(), "xfs")
	must(t, layer.Create(image, smallest, func(*os.File) error { return nil }))
	runOrSkip(t, "mkfs.xfs", "-q", "-m", "reflink=1", image)
	return mount(t, "-o", "loop", image)
}

// Small returns a directory on a new file system of the given size, such as "1m", or skips the test.
func Small(t testing.TB, size string) string {
	return mount(t, "-t", "tmpfs", "-o", "size="+size, "tmpfs")
}

func mount(t testing.TB, args ...string) string {
	dir := t.TempDir()
	runOrSkip(t, "mount", append(args, dir)...)
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

func runOrSkip(t testing.TB, program string, args ...string) {
	if os.Geteuid() != 0 {
		t.Skip("SKIPPED: only root can mount the file system that this test needs")
	}
	if output, err := exec.Command(program, args...).CombinedOutput(); err != nil {
		t.Skipf("SKIPPED: the file system that this test needs cannot be made: %s: %v %s", program, err, output)
	}
}
