package volume

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
)

func tarOf(t *testing.T, headers ...*tar.Header) io.Reader {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, header := range headers {
		require.NoError(t, writer.WriteHeader(header))
		_, err := writer.Write(bytes.Repeat([]byte("x"), int(header.Size)))
		require.NoError(t, err)
	}
	require.NoError(t, writer.Close())
	return &archive
}

func (r *rig) extract(headers ...*tar.Header) error {
	return r.files(func(f Files) error { return f.Extract("/", tarOf(r.t, headers...)) })
}

func link(name, target string) *tar.Header {
	return &tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: target}
}

func TestPathsAndArchivesStayInside(t *testing.T) {
	r, outside := newRig(t), t.TempDir()
	require.NoError(t, r.extract(&tar.Header{Name: "a/file", Size: 3, Mode: 0o6755},
		link("b/inner", "../a/file"), link("up", ".."), link("absolute", outside), link("loop", "loop")))
	content, err := r.read("b/inner")
	require.NoError(t, err)
	assert.Equal(t, "xxx", content)
	require.NoError(t, r.files(func(f Files) error {
		entry, err := f.Stat("b/inner", true)
		assert.EqualValues(t, 0o100755, entry.GetMode())
		return err
	}))

	for _, name := range []string{"../x", "a/../../x", "up/x", "absolute/x", "absolute", "loop", "a", "", "a\x00"} {
		_, err := r.read(name)
		assert.ErrorIs(t, err, errdefs.Invalid, name)
		assert.ErrorIs(t, r.write(name, "x"), errdefs.Invalid, name)
	}
	for _, header := range []*tar.Header{
		{Name: "../x"}, {Name: "absolute/x"}, {Name: "up/x"}, {Name: "null", Typeflag: tar.TypeChar}, {Name: "pipe", Typeflag: tar.TypeFifo},
		{Name: "hard", Typeflag: tar.TypeLink, Linkname: "../../store.db"}, {Name: "hard", Typeflag: tar.TypeLink, Linkname: "up/x"},
	} {
		assert.ErrorIs(t, r.extract(header), errdefs.Invalid, header.Name)
	}
	assert.ErrorIs(t, r.files(func(f Files) error { return f.Remove("/") }), errdefs.Invalid)
	_, err = r.read("missing")
	assert.EqualError(t, err, "/missing: no such file or directory")
	left, _ := os.ReadDir(outside)
	assert.Empty(t, left)
}

func TestCloneIsACopyOfItsOwn(t *testing.T) {
	r := newRig(t)
	require.NoError(t, r.extract(&tar.Header{Name: "a/file", Size: draftStep, Mode: 0o750}, link("a/up", "../b")))
	archiveOf := func(name string) []string {
		var archive bytes.Buffer
		require.NoError(t, r.Use(asAdmin(t), name, func(f Files) error { return f.Archive(asAdmin(t), ".", &archive) }))
		var entries []string
		for reader := tar.NewReader(&archive); ; {
			header, err := reader.Next()
			if err != nil {
				return entries
			}
			entries = append(entries, header.Name+" "+header.Linkname+header.FileInfo().Mode().String())
		}
	}
	size := r.bytes()
	clone, err := r.Clone(asAdmin(t), "v", "copy")
	require.NoError(t, err)
	assert.Equal(t, size, clone.Bytes)
	require.NoError(t, r.files(func(f Files) error { return f.Remove("a") }))
	assert.Equal(t, []string{"a/ drwxr-xr-x", "a/file -rwxr-x---", "a/up ../bLrwxrwxrwx"}, archiveOf("copy"))
	assert.Empty(t, archiveOf("v"))
	assert.EqualValues(t, entryCost, r.bytes())
	_, err = r.Clone(asAdmin(t), "v", "copy")
	assert.ErrorIs(t, err, errdefs.Conflict)
}

func TestFailedWriteChangesNothing(t *testing.T) {
	r := newRig(t)
	require.NoError(t, r.write("file", "old"))
	before := r.bytes()
	assert.ErrorContains(t, r.write("file", strings.Repeat("x", 5<<20)), "limits.volume_bytes")
	assert.ErrorIs(t, r.files(func(f Files) error {
		return f.WriteFile("file", guest.KeepMode, io.MultiReader(bytes.NewReader(make([]byte, 2<<20)), iotest.ErrReader(io.ErrClosedPipe)))
	}), io.ErrClosedPipe)
	content, _ := r.read("file")
	assert.Equal(t, "old", content)
	assert.Equal(t, before, r.bytes())
	drafts, _ := filepath.Glob(r.path(draftsDir, "*"))
	assert.Empty(t, drafts)
}
