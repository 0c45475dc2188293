package filetree

import (
	"archive/tar"
	"bytes"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/image/oci/ocitest"
)

func indexed(t *testing.T, archive []byte) *Tree {
	tree, err := FromTar(io.NewSectionReader(bytes.NewReader(archive), 0, int64(len(archive))))
	require.NoError(t, err)
	return tree
}

func TestLinksStayWithinTheTree(t *testing.T) {
	tree := indexed(t, ocitest.Tar(t, ocitest.File("etc/passwd", "its own"), ocitest.File("../../escaped", "inside"),
		ocitest.Link("a/absolute", "/etc/passwd"), ocitest.Link("a/upward", "../../../etc"), ocitest.Link("loop", "loop"), ocitest.Link("host", "/etc/hostname"),
		ocitest.Entry{Header: tar.Header{Name: "hard", Typeflag: tar.TypeLink, Linkname: "etc/passwd"}}))
	for name, want := range map[string]string{"a/absolute": "its own", "a/upward/passwd": "its own", "../hard": "its own", "escaped": "inside"} {
		text, err := tree.ReadText(name)
		require.NoError(t, err, name)
		assert.Equal(t, want, string(text))
	}
	for _, name := range []string{"loop", "host", "hard/below"} {
		_, err := tree.ReadText(name)
		assert.ErrorIs(t, err, fs.ErrNotExist, name)
	}
}

func TestADigestCoversWhatACopyKeeps(t *testing.T) {
	dir := t.TempDir()
	file := filepath.Join(dir, "file")
	digest := func() string {
		root, err := os.OpenRoot(dir)
		require.NoError(t, err)
		defer root.Close()
		ignore, err := ParseIgnore([]byte("*.log"))
		require.NoError(t, err)
		local, err := FromDir(root, ignore)
		require.NoError(t, err)
		var sent bytes.Buffer
		require.NoError(t, local.Write(&sent))
		whole, _ := indexed(t, sent.Bytes()).Find("/")
		sum, err := whole.Digest()
		require.NoError(t, err)
		return sum
	}
	require.NoError(t, os.WriteFile(file, []byte("one"), 0o644))
	last := digest()
	for i, edit := range []struct {
		matters bool
		do      func() error
	}{
		{false, func() error { return os.Chtimes(file, time.Unix(1, 0), time.Unix(1, 0)) }},
		{false, func() error { return os.WriteFile(file+".log", nil, 0o644) }},
		{true, func() error { return os.WriteFile(file, []byte("two"), 0o644) }},
		{true, func() error { return os.Chmod(file, 0o755) }},
		{true, func() error { return os.Rename(file, file+"2") }},
		{true, func() error { return os.Mkdir(file, 0o755) }},
	} {
		require.NoError(t, edit.do())
		now := digest()
		assert.Equal(t, edit.matters, now != last, i)
		last = now
	}
}
