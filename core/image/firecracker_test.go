package image

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const releasePath = "/download/v1.16.1/firecracker-v1.16.1-x86_64.tgz"

func releaseArchive(t *testing.T, programs ...string) []byte {
	entries := []tarEntry{fileEntry("release-v1.16.1-x86_64/firecracker-v1.16.1-x86_64.debug", []byte("symbols"))}
	for _, name := range programs {
		entries = append(entries, fileEntry("release-v1.16.1-x86_64/"+name+"-v1.16.1-x86_64", []byte(name)))
	}
	return compress(t, "gzip", tarball(t, entries...))
}

func checksumFile(archive []byte) []byte {
	return fmt.Appendf(nil, "%x  firecracker-v1.16.1-x86_64.tgz\n", sha256.Sum256(archive))
}

// serveRelease answers 404 for a nil file.
func serveRelease(t *testing.T, archive, checksums []byte) *httptest.Server {
	files := map[string][]byte{releasePath: archive, releasePath + ".sha256.txt": checksums}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if files[r.URL.Path] == nil {
			w.WriteHeader(http.StatusNotFound)
		}
		_, _ = w.Write(files[r.URL.Path])
	}))
	t.Cleanup(server.Close)
	return server
}

func TestFirecrackerIsInstalledOnce(t *testing.T) {
	archive, dataDir := releaseArchive(t, "firecracker", "jailer"), t.TempDir()
	server := serveRelease(t, archive, checksumFile(archive))
	assert.Empty(t, InstalledFirecracker(dataDir))

	var progress []string
	path, err := EnsureFirecracker(t.Context(), dataDir, server.URL+"/", func(line string) { progress = append(progress, line) })
	require.NoError(t, err)
	assert.NotEmpty(t, progress)
	assert.Equal(t, path, InstalledFirecracker(dataDir))
	assert.Equal(t, []string{"firecracker-v1.16.1", "jailer-v1.16.1"}, namesIn(t, filepath.Join(dataDir, "bin")))
	assert.Equal(t, "firecracker", string(readFile(t, path)))
	info, err := os.Stat(path)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o755), info.Mode())

	server.Close()
	again, err := EnsureFirecracker(t.Context(), dataDir, server.URL, nil)
	require.NoError(t, err)
	assert.Equal(t, path, again)
}

func TestBadReleaseInstallsNothing(t *testing.T) {
	good, partial := releaseArchive(t, "firecracker", "jailer"), releaseArchive(t, "jailer")
	for cause, server := range map[string]*httptest.Server{
		"but its checksum file says": serveRelease(t, good, checksumFile(partial)),
		"sha256.txt answered 404":    serveRelease(t, good, nil),
		"tgz answered 404":           serveRelease(t, nil, checksumFile(good)),
		"has no SHA-256":             serveRelease(t, good, []byte("<html>Sign in</html>")),
		"larger than":                serveRelease(t, good, make([]byte, maxChecksumBytes+1)),
		"holds no firecracker":       serveRelease(t, partial, checksumFile(partial)),
	} {
		dataDir := t.TempDir()
		_, err := EnsureFirecracker(t.Context(), dataDir, server.URL, nil)
		assert.ErrorContains(t, err, cause)
		assert.Empty(t, namesIn(t, filepath.Join(dataDir, "bin")))
	}
}

func TestStalledDownloadEnds(t *testing.T) {
	override(t, &stallTimeout, 50*time.Millisecond)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}))
	defer server.Close()
	_, err := EnsureFirecracker(t.Context(), t.TempDir(), server.URL, nil)
	assert.ErrorContains(t, err, "the server sent nothing")
}
