package files

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// headerOf reads "directory/", "link -> target", "hard => target" or "file".
func headerOf(entry string) tar.Header {
	header := tar.Header{Name: entry, Typeflag: tar.TypeReg, Mode: 0o755, Uid: os.Getuid(), Gid: os.Getgid()}
	if name, target, found := strings.Cut(entry, " -> "); found {
		header.Name, header.Linkname, header.Typeflag = name, target, tar.TypeSymlink
	} else if name, target, found := strings.Cut(entry, " => "); found {
		header.Name, header.Linkname, header.Typeflag = name, target, tar.TypeLink
	} else if strings.HasSuffix(entry, "/") {
		header.Typeflag = tar.TypeDir
	}
	return header
}

func archiveOfHeaders(t *testing.T, headers ...tar.Header) *bytes.Buffer {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, header := range headers {
		require.NoError(t, writer.WriteHeader(&header))
		_, err := writer.Write(bytes.Repeat([]byte("x"), int(header.Size)))
		require.NoError(t, err)
	}
	require.NoError(t, writer.Close())
	return &archive
}

func archiveOf(t *testing.T, entries ...string) *bytes.Buffer {
	var headers []tar.Header
	for _, entry := range entries {
		headers = append(headers, headerOf(entry))
	}
	return archiveOfHeaders(t, headers...)
}

// tree describes a directory in the words of headerOf.
func tree(t *testing.T, dir string) []string {
	var entries []string
	require.NoError(t, filepath.WalkDir(dir, func(name string, entry fs.DirEntry, err error) error {
		if target, err := os.Readlink(name); err == nil {
			name += " -> " + target
		} else if entry.IsDir() {
			name += "/"
		}
		entries = append(entries, strings.TrimPrefix(name, dir+"/"))
		return err
	}))
	return entries[1:]
}

func TestLayers(t *testing.T) {
	for name, c := range map[string]struct{ lower, upper, want []string }{
		"whiteouts":                         {[]string{"a/b/c", "a/d", "e"}, []string{"a/.wh.b", ".wh.e", ".wh.absent", "no/.wh.x"}, []string{"a/", "a/d"}},
		"an opaque directory":               {[]string{"a/old", "b"}, []string{"a/", "a/.wh..wh..opq", "a/new"}, []string{"a/", "a/new", "b"}},
		"an opaque marker that is last":     {[]string{"a/b/old", "a/c"}, []string{"a/b/new", "a/.wh..wh..opq"}, []string{"a/", "a/b/", "a/b/new"}},
		"a whiteout of the layer's file":    {nil, []string{"a", ".wh.a", ".wh..wh.plnk/1"}, []string{"a"}},
		"a directory that comes again":      {[]string{"a/old"}, []string{"a/.wh.x", ".wh.a", "a/new"}, []string{"a/", "a/new"}},
		"a file over a directory, and back": {[]string{"a/b", "c"}, []string{"a", "c/", "c/d"}, []string{"a", "c/", "c/d"}},
		"a directory over a link":           {[]string{"real/", "a -> real"}, []string{"a/", "a/b"}, []string{"a/", "a/b", "real/"}},
		"a link over the layer's directory": {nil, []string{"a/", "a/b", "a -> c", "a/d"}, []string{"a -> c", "c/", "c/d"}},
		"an absolute link":                  {[]string{"lib -> /usr/lib"}, []string{"/lib/x", "y => lib/x"}, []string{"lib -> /usr/lib", "usr/", "usr/lib/", "usr/lib/x", "y"}},
		"a link above the root":             {[]string{"up -> ../../.."}, []string{"up/x"}, []string{"up -> ../../..", "x"}},
		"a whiteout of a link":              {[]string{"a/b", "l -> a"}, []string{".wh.l"}, []string{"a/", "a/b"}},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			for _, layer := range [][]string{c.lower, c.upper} {
				require.NoError(t, Extract(dir, archiveOf(t, layer...), ExtractOptions{Layer: true}))
			}
			assert.Equal(t, c.want, tree(t, dir))
		})
	}
}

func TestALayerKeepsOwnersBitsAndTimes(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can give files away")
	}
	dir, then := t.TempDir(), time.Unix(1e9, 0)
	require.NoError(t, Extract(dir, archiveOfHeaders(t,
		tar.Header{Name: "d/", Typeflag: tar.TypeDir, Mode: 0o3775, Uid: 5, ModTime: then},
		tar.Header{Name: "d/su", Mode: 0o4755, Uid: 5, Gid: 6, Size: 3, ModTime: then, PAXRecords: map[string]string{xattrRecord + "user.note": "kept", xattrRecord + "com.apple.x": ""}},
		tar.Header{Name: "d/same", Typeflag: tar.TypeLink, Linkname: "d/su"},
		tar.Header{Name: "d/link", Typeflag: tar.TypeSymlink, Linkname: "su", Uid: 7, ModTime: then},
		tar.Header{Name: "d/fifo", Typeflag: tar.TypeFifo, Mode: 0o666, Uid: 8, ModTime: then},
	), ExtractOptions{Layer: true}))
	for name, want := range map[string][2]uint32{
		"d": {unix.S_IFDIR | 0o3775, 5}, "d/same": {unix.S_IFREG | 0o4755, 5}, "d/link": {unix.S_IFLNK | 0o777, 7}, "d/fifo": {unix.S_IFIFO | 0o666, 8},
	} {
		info, err := os.Lstat(dir + "/" + name)
		require.NoError(t, err)
		status := info.Sys().(*syscall.Stat_t)
		assert.Equal(t, want, [2]uint32{status.Mode, status.Uid}, name)
		assert.True(t, info.ModTime().Equal(then), name)
	}
	note := make([]byte, 4)
	if _, err := unix.Getxattr(dir+"/d/su", "user.note", note); !errors.Is(err, unix.EOPNOTSUPP) {
		assert.Equal(t, "kept", string(note))
	}
}

func TestWhatALayerSkips(t *testing.T) {
	for name, want := range map[string]bool{"/run/forkd": true, "/run/sshd": false, "/dev/null": true, "/etc/hosts": true, "/etc": false, "/runner": false, "/srv/proc": false} {
		assert.Equal(t, want, shielded(name), name)
	}
}

func TestNoArchiveReachesOutside(t *testing.T) {
	for _, layer := range []bool{false, true} {
		for _, entries := range [][]string{
			{"../outside/new"}, {"a/../../outside/new"}, {"l -> ../outside", "l/new"}, {"l -> OUTSIDE", "l/deep/new"},
			{"l -> OUTSIDE/kept", "l"}, {"l -> OUTSIDE", "l/"}, {"h => ../outside/kept"}, {"l -> OUTSIDE", "h => l/kept"},
			{"l -> OUTSIDE", "l/.wh.kept"}, {"l -> ../outside", "l/.wh..wh..opq"}, {".wh..."}, {"l -> l", "l/x"},
		} {
			dir := t.TempDir()
			outside := dir + "/outside"
			require.NoError(t, Write(outside+"/kept", nil, strings.NewReader("kept")))
			for i := range entries {
				entries[i] = strings.ReplaceAll(entries[i], "OUTSIDE", outside)
			}
			if err := Extract(dir+"/target", archiveOf(t, entries...), ExtractOptions{Layer: layer}); err != nil {
				assert.True(t, errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ELOOP), "%v: %v", entries, err)
			}
			require.Equal(t, []string{"kept"}, tree(t, outside), entries)
			var status unix.Stat_t
			require.NoError(t, unix.Stat(outside+"/kept", &status))
			assert.EqualValues(t, []uint64{4, 1, 0o644}, []uint64{uint64(status.Size), status.Nlink, uint64(status.Mode & 0o777)}, entries)
		}
	}
}

func TestAPlainArchiveDestroysNoDirectory(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, Extract(dir, archiveOf(t, "a/b", "file", "inside -> "+dir+"/a"), ExtractOptions{}))
	for _, entry := range []string{"a", "a -> b", "file/"} {
		require.ErrorIs(t, Extract(dir, archiveOf(t, entry), ExtractOptions{}), unix.EEXIST, entry)
	}
	require.NoError(t, Extract(dir, archiveOf(t, "./", "inside/", "inside/.wh.b"), ExtractOptions{}))
	assert.Equal(t, []string{"a/", "a/.wh.b", "a/b", "file", "inside -> " + dir + "/a"}, tree(t, dir))
}

func TestInputThatBreaksOffChangesNoFile(t *testing.T) {
	dir, cut := t.TempDir(), errors.New("cut")
	require.NoError(t, errors.Join(Write(dir+"/a", nil, strings.NewReader("old")), os.Link(dir+"/a", dir+"/same")))
	big := headerOf("a")
	big.Size = 5000
	require.ErrorContains(t, Extract(dir, io.LimitReader(archiveOfHeaders(t, big), 3000), ExtractOptions{}), "cut short")
	require.ErrorIs(t, Extract(dir, io.MultiReader(archiveOf(t), iotest.ErrReader(cut)), ExtractOptions{}), cut)
	require.ErrorIs(t, Write(dir+"/a", nil, io.MultiReader(strings.NewReader("new"), iotest.ErrReader(cut))), cut)
	var content strings.Builder
	require.NoError(t, Read(t.Context(), dir+"/a", &content))

	require.NoError(t, Write(dir+"/a", nil, strings.NewReader("!")))
	require.NoError(t, Read(t.Context(), dir+"/same", &content), "a file with two names is written in place")
	assert.Equal(t, []any{"old!", []string{"a", "same"}}, []any{content.String(), tree(t, dir)})
}
