package localfiles

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func archiveOf(t *testing.T, headers ...tar.Header) io.Reader {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, header := range headers {
		require.NoError(t, writer.WriteHeader(&header))
	}
	require.NoError(t, writer.Close())
	return &archive
}

func file(name string) tar.Header      { return tar.Header{Name: name, Mode: 0o644} }
func directory(name string) tar.Header { return tar.Header{Name: name + "/", Typeflag: tar.TypeDir} }
func link(name, target string) tar.Header {
	return tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: target}
}

func tree(t *testing.T, dir string) (names []string) {
	require.NoError(t, filepath.WalkDir(dir, func(name string, _ fs.DirEntry, err error) error {
		names = append(names, strings.TrimPrefix(name, dir+"/"))
		return err
	}))
	return names[1:]
}

func TestADownloadStaysInItsDirectory(t *testing.T) {
	for name, entries := range map[string][]tar.Header{
		"a step up":               {file("../outside/x")},
		"a step up further in":    {directory("a"), file("a/../../outside/x")},
		"an absolute name":        {file("/x")},
		"through its own link":    {link("l", "../outside"), file("l/x")},
		"through an older link":   {file("older/x")},
		"a directory over a link": {directory("older"), file("older/x")},
		"a link behind a link":    {link("here", "."), link("here/up", "..")},
		"a link over a directory": {directory("a"), link("a", "."), link("a/up", "..")},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			outside, target := dir+"/outside", dir+"/target"
			require.NoError(t, errors.Join(os.Mkdir(outside, 0o755), os.Mkdir(target, 0o755), os.Symlink(outside, target+"/older")))
			require.Error(t, StoreDir(target, "", archiveOf(t, entries...), func(string, string) {}))
			assert.Empty(t, tree(t, outside))
			assert.NotContains(t, tree(t, target), "up")
		})
	}
}

func TestLinksThatLeadOutAndSpecialFilesAreLeftOut(t *testing.T) {
	dir, setuid := t.TempDir(), tar.Header{Name: "setuid", Mode: 0o4700}
	var skipped []string
	require.NoError(t, StoreDir(dir, "", archiveOf(t,
		directory("a"), link("a/in", "../setuid"), link("a/out", "../.."), link("absolute", "/etc"), link("here", "."), link("late", "here/.."),
		tar.Header{Name: "hard", Typeflag: tar.TypeLink, Linkname: "/etc/passwd"}, tar.Header{Name: "fifo", Typeflag: tar.TypeFifo}, setuid,
	), func(name, _ string) { skipped = append(skipped, name) }))
	assert.Equal(t, []string{"a/out", "absolute", "late", "hard", "fifo"}, skipped)
	assert.Equal(t, []string{"a", "a/in", "here", "setuid"}, tree(t, dir))
	info, err := os.Stat(dir + "/a/in")
	require.NoError(t, err)
	assert.Equal(t, fs.FileMode(0o700), info.Mode())
}

func TestNamesThatWindowsWouldMisread(t *testing.T) {
	for _, name := range []string{`..\x`, "C:", "C:x", "file:stream", "NUL", "con.txt", "Aux .tar.gz", "COM1", "lpt²", "CONIN$", "dot.", "space ", ".. ", "a\n", "\xff"} {
		assert.Error(t, checkName(name, true), name)
		assert.NoError(t, checkName(name, false), name)
	}
	for _, name := range []string{"console", "com10", "a b.txt", ".git", "日本"} {
		assert.NoError(t, checkName(name, true), name)
	}
	assert.False(t, staysInside("l", `..\..`, true))
	assert.False(t, staysInside("l", "C:/Windows", true))
}

func TestAFailedDownloadLeavesTheOldFile(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, StoreFile(dir, "kept", 0o644, strings.NewReader("old")))
	require.ErrorContains(t, StoreFile(dir, "kept", 0o644, io.MultiReader(strings.NewReader("new"), iotest.ErrReader(errors.New("cut")))), "cut")
	content, err := os.ReadFile(dir + "/kept")
	require.NoError(t, err)
	assert.Equal(t, []any{"old", []string{"kept"}}, []any{string(content), tree(t, dir)})
}
