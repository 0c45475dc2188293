// Package ocitest makes images, and a registry that serves them. It is for tests alone.
package ocitest

import (
	"archive/tar"
	"bytes"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/require"
)

// What the registry accepts.
const (
	Username = "ada"
	Password = "pass word:1815"
	Token    = "token-1843"
)

// Entry is a member of a tar.
type Entry struct {
	tar.Header
	Content string
}

// File returns a regular file that all may read and run.
func File(name, content string) Entry { return Entry{tar.Header{Name: name, Mode: 0o755}, content} }

// Link returns a symbolic link.
func Link(name, target string) Entry {
	return Entry{Header: tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: target}}
}

// Tar returns an archive of the entries.
func Tar(t testing.TB, entries ...Entry) []byte {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, entry := range entries {
		entry.Size = int64(len(entry.Content))
		require.NoError(t, writer.WriteHeader(&entry.Header))
		_, err := io.WriteString(writer, entry.Content)
		require.NoError(t, err)
	}
	require.NoError(t, writer.Close())
	return archive.Bytes()
}

// Layer returns a layer of a tar, compressed with gzip unless an option says otherwise.
func Layer(t testing.TB, archive []byte, options ...tarball.LayerOption) v1.Layer {
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive)), nil }, options...)
	require.NoError(t, err)
	return layer
}

// Image returns one for linux/amd64.
func Image(t testing.TB, config v1.Config, layers ...v1.Layer) v1.Image {
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: "amd64", Config: config})
	require.NoError(t, err)
	image, err = mutate.AppendLayers(image, layers...)
	require.NoError(t, err)
	return image
}

// Save writes images by name as `docker save` does, and returns the file.
func Save(t testing.TB, images map[string]v1.Image) string {
	path, tagged := t.TempDir()+"/saved.tar", map[name.Tag]v1.Image{}
	for given, image := range images {
		tag, err := name.NewTag(given)
		require.NoError(t, err)
		tagged[tag] = image
	}
	require.NoError(t, tarball.MultiWriteToFile(path, tagged))
	return path
}

// Layout writes images by name as an OCI layout, and returns the directory.
func Layout(t testing.TB, images map[string]v1.Image) string {
	dir, err := layout.Write(t.TempDir(), empty.Index)
	require.NoError(t, err)
	for given, image := range images {
		require.NoError(t, dir.AppendImage(image, layout.WithAnnotations(map[string]string{"org.opencontainers.image.ref.name": given})))
	}
	return string(dir)
}

// Registry is one on loopback that wants credentials.
type Registry struct {
	Host string
	// BlobBytes counts what it has sent of layers and configurations.
	BlobBytes atomic.Int64
}

// NewRegistry starts one that ends with the test.
func NewRegistry(t testing.TB) *Registry {
	r, open := &Registry{}, registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		user, password, _ := request.BasicAuth()
		if (user != Username || password != Password) && request.Header.Get("Authorization") != "Bearer "+Token {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		if request.Method == http.MethodGet && strings.Contains(request.URL.Path, "/blobs/") {
			w = counting{w, &r.BlobBytes}
		}
		open.ServeHTTP(w, request)
	}))
	t.Cleanup(server.Close)
	r.Host = server.Listener.Addr().String()
	return r
}

type counting struct {
	http.ResponseWriter
	bytes *atomic.Int64
}

func (c counting) Write(p []byte) (int, error) {
	c.bytes.Add(int64(len(p)))
	return c.ResponseWriter.Write(p)
}

// Push adds an image or an index, and returns its reference.
func (r *Registry) Push(t testing.TB, repository string, image remote.Taggable) string {
	reference, err := name.ParseReference(r.Host + "/" + repository)
	require.NoError(t, err)
	require.NoError(t, remote.Push(reference, image, remote.WithAuth(&authn.Basic{Username: Username, Password: Password})))
	return reference.String()
}
