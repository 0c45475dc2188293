package oci

import (
	"archive/tar"
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/compression"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image/oci/ocitest"
)

var login = Credentials{Username: ocitest.Username, Password: ocitest.Password}

func named(t *testing.T, word string) v1.Image {
	return ocitest.Image(t, v1.Config{Env: []string{"A=old", "odd", "A=" + word}, WorkingDir: "srv/"},
		ocitest.Layer(t, ocitest.Tar(t, ocitest.File("/word", word)), tarball.WithCompression(compression.ZStd)))
}

func requireNamed(t *testing.T, image *Image, word string) {
	t.Helper()
	require.Equal(t, []any{[]string{"A=" + word}, "/srv"}, []any{image.Config.Env, image.Config.WorkingDir})
	var out bytes.Buffer
	require.NoError(t, image.Layers[0].WriteTar(&out, 1<<20))
	require.Equal(t, ocitest.Tar(t, ocitest.File("word", word)), out.Bytes())
}

func forPlatforms(t *testing.T, architectures ...string) (index v1.ImageIndex) {
	index = empty.Index
	for _, name := range architectures {
		made := v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: name}}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: named(t, name), Descriptor: made})
	}
	return index
}

func TestPull(t *testing.T) {
	registry := ocitest.NewRegistry(t)
	both := registry.Push(t, "both", forPlatforms(t, "arm64", "amd64"))
	for _, credentials := range []Credentials{login, {Token: ocitest.Token}} {
		image, err := Puller{Credentials: credentials}.Pull(t.Context(), both)
		require.NoError(t, err)
		requireNamed(t, image, "amd64")
	}
	mac, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: "arm64"})
	require.NoError(t, err)
	for reference, want := range map[string]string{
		registry.Push(t, "index", forPlatforms(t, "arm64")): `it is for "linux/arm64"`,
		registry.Push(t, "mac", mac):                        "--platform linux/amd64",
		registry.Host + "/absent":                           "the registry does not have it",
		"https://ada:hunter2@" + registry.Host + "/app":     "ada:xxxxx@",
	} {
		_, err := Puller{Credentials: login}.Pull(t.Context(), reference)
		assert.ErrorContains(t, err, want)
	}
	_, err = Puller{Credentials: Credentials{Username: ocitest.Username, Password: "hunter2"}}.Pull(t.Context(), both)
	assert.Equal(t, errdefs.Invalid, errdefs.ClassOf(err))
	assert.NotContains(t, fmt.Sprintf("%v %+v", err, login), "hunter2")
}

func TestRegistryThatGoesSilentIsGivenUp(t *testing.T) {
	defer func(old time.Duration) { stallTimeout = old }(stallTimeout)
	stallTimeout = 200 * time.Millisecond
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, "manifests") {
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		}
	}))
	defer server.Close()
	_, err := Puller{Credentials: Credentials{}}.Pull(t.Context(), server.Listener.Addr().String()+"/app")
	assert.ErrorIs(t, err, errdefs.Unavailable)
	assert.ErrorContains(t, err, "sent nothing for 200ms")
}

func open(archive []byte, imageName string) (*Image, error) {
	return OpenArchive(io.NewSectionReader(bytes.NewReader(archive), 0, int64(len(archive))), digestOf(archive), imageName)
}

func tarOf(t *testing.T, dir string) []byte {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	require.NoError(t, writer.AddFS(os.DirFS(dir)))
	require.NoError(t, writer.Close())
	return archive.Bytes()
}

func TestArchives(t *testing.T) {
	two := map[string]v1.Image{"one": named(t, "one"), "two:2": named(t, "two")}
	saved, err := os.ReadFile(ocitest.Save(t, two))
	require.NoError(t, err)
	for _, archive := range [][]byte{saved, tarOf(t, ocitest.Layout(t, two))} {
		image, err := open(archive, "docker.io/library/two:2")
		require.NoError(t, err)
		requireNamed(t, image, "two")
		_, err = open(archive, "")
		assert.ErrorContains(t, err, "image_name must pick one")
		assert.ErrorContains(t, err, "two:2")
	}

	nested, err := layout.Write(t.TempDir(), mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: forPlatforms(t, "arm64", "amd64")}))
	require.NoError(t, err)
	image, err := open(tarOf(t, string(nested)), "")
	require.NoError(t, err)
	requireNamed(t, image, "amd64")

	file, manifest := ocitest.File, ocitest.File("manifest.json", `[{"Config": "c", "Layers": ["l"]}]`)
	for want, archive := range map[string][]byte{
		"nor the /bin, /etc or /usr": ocitest.Tar(t, file("notes/passwd", "")),
		"not a whole tar file":       saved[:700],
		"is malformed":               ocitest.Tar(t, file("index.json", "{")),
		"lists no image":             ocitest.Tar(t, file("manifest.json", "[]")),
		`lacks "c"`:                  ocitest.Tar(t, manifest, ocitest.Link("c", "/etc/passwd")),
		`lacks "l"`:                  ocitest.Tar(t, manifest, file("c", "{}"), ocitest.Link("l", "l")),
		"its configuration names 0":  ocitest.Tar(t, manifest, file("c", "{}"), file("l", "")),
		"the limit is 8388608":       ocitest.Tar(t, manifest, file("c", strings.Repeat(" ", maxDocument+1))),
	} {
		_, err := open(archive, "")
		assert.ErrorContains(t, err, want)
	}
}

func plainLayer(content []byte) Layer {
	return Layer{DiffID: digestOf(content), open: func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(content)), nil }}
}

func TestLayers(t *testing.T) {
	rich := ocitest.Entry{Header: tar.Header{
		Name: strings.Repeat("é/", 200) + "\xff", Uid: 1 << 30, Mode: 0o4755, PAXRecords: map[string]string{"SCHILY.xattr.security.capability": "\x01\x00\xff"},
	}}
	var out bytes.Buffer
	require.NoError(t, plainLayer(ocitest.Tar(t, rich)).WriteTar(&out, 1<<20))
	assert.Equal(t, ocitest.Tar(t, rich), out.Bytes())
	assert.NoError(t, plainLayer(nil).WriteTar(io.Discard, 1<<20))

	good := ocitest.Tar(t, ocitest.File("a", "a"))
	swapped := plainLayer(ocitest.Tar(t, ocitest.File("a", "b")))
	swapped.DiffID = digestOf(good)
	hardLink := ocitest.Entry{Header: tar.Header{Name: "a", Typeflag: tar.TypeLink, Linkname: "../token"}}
	for want, layer := range map[string]Layer{
		"its digest is":         swapped,
		"unexpected EOF":        plainLayer(good[:100]),
		`"a/../../b" leads out`: plainLayer(ocitest.Tar(t, ocitest.File("a/../../b", ""))),
		`"../token" leads out`:  plainLayer(ocitest.Tar(t, hardLink)),
		"more than the limit":   plainLayer(append(good, make([]byte, 1<<20)...)),
	} {
		assert.ErrorContains(t, layer.WriteTar(io.Discard, 1<<20), want)
	}
}

func TestDockerCredentials(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("DOCKER_CONFIG", dir)
	find := func(reference string) Credentials {
		found, err := DockerCredentials(reference)
		require.NoError(t, err)
		return found
	}
	assert.Zero(t, find("python"))
	config := fmt.Sprintf("\ufeff"+`{"credsStore": "absent", "auths": {"https://index.docker.io/v1/": {"auth": %q}, "helped.example": {}}}`,
		base64.StdEncoding.EncodeToString([]byte(login.Username+":"+login.Password)))
	require.NoError(t, os.WriteFile(dir+"/config.json", []byte(config), 0o600))
	assert.Equal(t, login, find("python:3"))
	assert.Zero(t, find("helped.example/app"))
	assert.Zero(t, find("index.docker.io.example/app"))
}

func TestCredentialHelpers(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("DOCKER_CONFIG", dir)
	t.Setenv("PATH", dir)
	for name, text := range map[string]string{
		"config.json":              `{"credsStore": "store", "credHelpers": {"cloud.example": "cloud", "locked.example": "locked"}}`,
		"docker-credential-cloud":  `echo '{"Username": "<token>", "Secret": "refresh"}'`,
		"docker-credential-locked": "echo the keychain is locked; exit 1",
		"docker-credential-store": `read -r server; [ "$1 $server" = "get https://index.docker.io/v1/" ] || { echo credentials not found in native keychain; exit 1; }
			echo '{"Username": "ada", "Secret": "hunter2"}'`,
	} {
		if name != "config.json" {
			text = "#!/bin/sh\n" + text
		}
		require.NoError(t, os.WriteFile(dir+"/"+name, []byte(text), 0o700))
	}
	for reference, want := range map[string]Credentials{"python": {Username: "ada", Password: "hunter2"}, "cloud.example/app": {IdentityToken: "refresh"}, "other.example/app": {}} {
		found, err := DockerCredentials(reference)
		require.NoError(t, err)
		assert.True(t, want == found, reference)
	}
	_, err := DockerCredentials("locked.example/app")
	assert.ErrorContains(t, err, "the keychain is locked")
}

func TestAMirrorIsAskedFirstWithItsOwnCredentials(t *testing.T) {
	origin, mirror, dir := ocitest.NewRegistry(t), ocitest.NewRegistry(t), t.TempDir()
	t.Setenv("DOCKER_CONFIG", dir)
	both, only := origin.Push(t, "both", named(t, "origin")), origin.Push(t, "only", named(t, "origin"))
	mirror.Push(t, "cache/both", named(t, "mirror"))
	mirror.Push(t, "library/python:3", named(t, "hub"))
	puller := Puller{Credentials: login, Mirrors: map[string]string{origin.Host: "http://" + mirror.Host + "/cache", "docker.io": mirror.Host}}
	requirePulled := func(reference, word string) {
		image, err := puller.Pull(t.Context(), reference)
		require.NoError(t, err)
		requireNamed(t, image, word)
	}
	requirePulled(both, "origin") // the same password would have opened the mirror

	saved := fmt.Sprintf(`{"auths": {%q: {"username": %q, "password": %q}}}`, mirror.Host, login.Username, login.Password)
	require.NoError(t, os.WriteFile(dir+"/config.json", []byte(saved), 0o600))
	requirePulled(both, "mirror")
	requirePulled(only, "origin")
	requirePulled("python:3", "hub")
	_, err := puller.Pull(t.Context(), origin.Host+"/absent")
	assert.ErrorContains(t, err, "Its mirror was asked first")
}

func TestATarOfARootIsAnImageAndAnyOtherIsNot(t *testing.T) {
	root := ocitest.Tar(t, ocitest.File("./notes", ""), ocitest.File("./bin/sh", "shell"))
	saved, err := os.ReadFile(ocitest.Save(t, map[string]v1.Image{"one": named(t, "one")}))
	require.NoError(t, err)
	require.NoError(t, errors.Join(CheckArchive(bytes.NewReader(root)), CheckArchive(bytes.NewReader(saved))))
	image, err := open(root, "")
	require.NoError(t, err)
	var layer bytes.Buffer
	require.NoError(t, image.Layers[0].WriteTar(&layer, 1<<20))
	assert.Equal(t, ocitest.Tar(t, ocitest.File("notes", ""), ocitest.File("bin/sh", "shell")), layer.Bytes())

	assert.ErrorContains(t, CheckArchive(bytes.NewReader(ocitest.Tar(t, ocitest.File("photo.jpg", "")))), "neither the manifest.json")
	assert.ErrorContains(t, CheckArchive(strings.NewReader("FROM python\n")), "not a tar file")
}
