package layers

import (
	"bytes"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/plugins/storage/internal/fusefs"
	"github.com/forkd/forkd/plugins/storage/internal/storagetest"
)

const page = 4096

func TestMain(m *testing.M) {
	// Under the race detector, plugin and helper would each sleep as they exit.
	os.Setenv("GORACE", "atexit_sleep_ms=0")
	conformance.Main(m, func() { storage.Kind.ServeDetached(New) })
}

func TestConformance(t *testing.T) {
	needFUSE(t)
	spec := conformance.Self(t)
	t.Cleanup(func() { requireNothingLeft(t, spec) })
	conformance.Storage(t, spec)
}

func needFUSE(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "mount")
	if _, err := fusefs.New(dir, func(string) fusefs.File { return nil }); err != nil {
		t.Skipf("SKIPPED: the layers backend is not tested, since FUSE does not work here: %v", err)
	}
	require.NoError(t, fusefs.Detach(dir))
}

// host stands for the daemon.
type host struct {
	storage.StorageClient
	t       *testing.T
	spec    plugin.Spec
	process *plugin.Process
}

func startHost(t *testing.T, dataDir string) *host {
	needFUSE(t)
	h := &host{t: t, spec: conformance.Self(t)}
	h.spec.DataDir = dataDir
	h.start()
	t.Cleanup(func() {
		h.process.Close()
		requireNothingLeft(t, h.spec)
	})
	return h
}

func (h *host) start() {
	var err error
	h.StorageClient, h.process, err = storage.Kind.Start(h.spec)
	require.NoError(h.t, err)
}

func stateDir(spec plugin.Spec) string {
	return filepath.Join(spec.DataDir, "run", "storage."+spec.Name)
}

func (h *host) helperPid() int {
	pid, err := plugin.HelperPid(h.t.Context(), stateDir(h.spec))
	require.NoError(h.t, err)
	return pid
}

func (h *host) killHelper() {
	pid := h.helperPid()
	require.NoError(h.t, syscall.Kill(pid, syscall.SIGKILL))
	requireEnds(h.t, pid)
}

func (h *host) addLayer(id string, size int64, letter string, offset int64) {
	storagetest.AddLayer(h.t, h, h.spec.DataDir, id, size, pageOf(letter), offset)
}

func (h *host) openDisk(id string, chain ...string) *os.File {
	disk, err := h.CreateDisk(h.t.Context(), &storage.CreateDiskRequest{Id: id, Chain: chain})
	require.NoError(h.t, err)
	return open(h.t, disk.GetPath())
}

// export seals the disk "vm", and returns the exported file.
func (h *host) export(name string) (*os.File, *storage.Exported) {
	seal, path := &storage.Seal{Id: "vm", Seal: name}, filepath.Join(h.spec.DataDir, name)
	_, err := h.SealDisk(h.t.Context(), seal)
	require.NoError(h.t, err)
	exported, err := h.ExportSeal(h.t.Context(), &storage.ExportSealRequest{Seal: seal, Path: path})
	require.NoError(h.t, err)
	return open(h.t, path), exported
}

func open(t *testing.T, path string) *os.File {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(t, err)
	t.Cleanup(func() { file.Close() })
	return file
}

func pageOf(letter string) []byte { return bytes.Repeat([]byte(letter), page) }

func writePage(t *testing.T, file *os.File, letter string, offset int64) {
	t.Helper()
	_, err := file.WriteAt(pageOf(letter), offset)
	require.NoError(t, err)
}

func requirePage(t *testing.T, file *os.File, letter string, offset int64) {
	t.Helper()
	content := make([]byte, page)
	_, err := file.ReadAt(content, offset)
	require.NoError(t, err)
	require.True(t, bytes.Equal(pageOf(letter), content), "the page at %d starts with %q, not %q", offset, content[:8], letter)
}

// requireNothingLeft also shows what the helper logged, such as a data race. A mount would keep its directory.
func requireNothingLeft(t *testing.T, spec plugin.Spec) {
	t.Helper()
	log, _ := os.ReadFile(filepath.Join(stateDir(spec), "helper.log"))
	require.NoDirExists(t, stateDir(spec), "%s", log)
}
