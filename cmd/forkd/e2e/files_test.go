package e2e

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"iter"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// guestFiles is a sandbox's files, with calls that must succeed.
type guestFiles struct{ client.Files }

func (b box) filesAs(user string) guestFiles { return guestFiles{b.daemon.Files(b.ID, user)} }

func (f guestFiles) tryPut(t testing.TB, path, content string) error {
	return f.Write(within(t), path, 0, strings.NewReader(content))
}

func (f guestFiles) put(t testing.TB, path, content string) {
	t.Helper()
	require.NoError(t, f.tryPut(t, path, content))
}

func (f guestFiles) tryGet(t testing.TB, path string) (string, error) {
	stream, err := f.Open(within(t), path)
	if err != nil {
		return "", err
	}
	defer stream.Close()
	content, err := io.ReadAll(stream)
	return string(content), err
}

func (f guestFiles) get(t testing.TB, path string) string {
	t.Helper()
	content, err := f.tryGet(t, path)
	require.NoError(t, err)
	return content
}

func (f guestFiles) entry(t testing.TB, path string) api.FileEntry {
	t.Helper()
	entry, err := f.Lstat(within(t), path)
	require.NoError(t, err)
	return entry
}

func (f guestFiles) names(t testing.TB, dir string) (names []string) {
	t.Helper()
	entries, err := f.List(within(t), dir)
	require.NoError(t, err)
	for _, entry := range entries {
		names = append(names, entry.Name)
	}
	return names
}

func requireFileError(t testing.TB, err error, class errdefs.Class, words string) {
	t.Helper()
	require.ErrorIs(t, err, class)
	require.ErrorContains(t, err, words)
}

// noise is the same bytes each time.
func noise(size int64) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{}), size) }

func noiseText(size int64) string {
	content, _ := io.ReadAll(noise(size))
	return string(content)
}

// tarOfHeaders gives each regular file its name as content.
func tarOfHeaders(t testing.TB, headers ...tar.Header) io.Reader {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, header := range headers {
		var content []byte
		if header.Typeflag == 0 {
			content = []byte(header.Name)
		}
		header.Size = int64(len(content))
		require.NoError(t, writer.WriteHeader(&header))
		_, err := writer.Write(content)
		require.NoError(t, err)
	}
	require.NoError(t, writer.Close())
	return &archive
}

func TestFiles(t *testing.T) {
	testenv.SlowInLab(t)
	child, ctx := shared.one(t), within(t)
	root, user := child.filesAs(""), child.filesAs("user")
	child.eval(t, `import os
os.makedirs('/srv/odd'); os.mkfifo('/srv/odd/fifo'); os.symlink('real', '/srv/odd/link')
os.mkdir('/srv/many'); [open(f'/srv/many/{n:0200}', 'w').close() for n in range(1500)]`)

	t.Run("bytes and names arrive as they are", func(t *testing.T) {
		for path, content := range map[string]string{
			"/srv/new/deep/empty": "", "/srv/a b&c=d;%41+#?.txt": "spaces", "/srv/日本語/файл\n🙂": "scripts",
			"/dev/shm/on-tmpfs": noiseText(256 << 10), "/srv/noise": noiseText(1<<20 + 1),
		} {
			root.put(t, path, content)
			require.True(t, content == root.get(t, path), path)
			entry := root.entry(t, path)
			require.Equal(t, []any{path, api.TypeFile, int64(len(content)), uint32(0o644), "root"}, []any{entry.Path, entry.Type, entry.Size, entry.Mode, entry.Owner})
		}
		require.Equal(t, "'scripts'", child.eval(t, `open('/srv/日本語/файл\n🙂').read()`))
		root.put(t, "/srv/latin1/caf\xe9", "bytes")
		entries, err := root.List(ctx, "/srv/latin1")
		require.NoError(t, err)
		require.Equal(t, "bytes", root.get(t, string(entries[0].PathBase64)))
	})
	t.Run("a user has its own home, ownership and rights", func(t *testing.T) {
		require.NoError(t, user.Write(ctx, "bin/tool", 0o750, strings.NewReader("mine")))
		for _, path := range []string{"/home/user/bin", "/home/user/bin/tool"} {
			require.Equal(t, []string{"user", "user"}, []string{root.entry(t, path).Owner, root.entry(t, path).Group})
		}
		root.put(t, "/home/user/bin/tool", "root's edit")
		tool := user.entry(t, "~/bin/tool")
		require.Equal(t, []any{"user", uint32(0o750)}, []any{tool.Owner, tool.Mode}, "a rewrite keeps both")

		root.put(t, "/home/user/roots", "root's")
		_, readErr := user.tryGet(t, "/etc/shadow")
		for _, err := range []error{readErr, user.tryPut(t, "/etc/new", ""), user.tryPut(t, "roots", ""), user.Remove(ctx, "/etc/passwd"), user.Mkdir(ctx, "/opt/x")} {
			requireFileError(t, err, errdefs.Invalid, "permission denied")
		}
		require.NoError(t, root.Write(ctx, "/etc/open", 0o666, strings.NewReader("a longer text")))
		user.put(t, "/etc/open", "short")
		require.Equal(t, []string{"short", "root"}, []string{root.get(t, "/etc/open"), root.entry(t, "/etc/open").Owner})
		requireFileError(t, child.filesAs("nobody-at-all").tryPut(t, "x", ""), errdefs.Invalid, "no user")
		require.Contains(t, root.get(t, "/etc/shadow"), "root:", "the agent has its rights back")
	})
	t.Run("special files are read, written through, or refused", func(t *testing.T) {
		require.Contains(t, root.get(t, "/proc/meminfo"), "MemTotal")
		root.put(t, "/proc/sys/vm/swappiness", "7\n")
		require.Equal(t, "7\n", root.get(t, "/proc/sys/vm/swappiness"))
		root.put(t, "/srv/odd/link", "through")
		link := root.entry(t, "/srv/odd/link")
		require.Equal(t, []string{"through", api.TypeSymlink, "real"}, []string{root.get(t, "/srv/odd/real"), link.Type, link.Target})
		for path, words := range map[string]string{"/srv/odd/fifo": "a FIFO", "/dev/zero": "a device", "/srv": "a directory", "/etc/passwd/x": "not a directory", "a\x00": "NUL"} {
			_, err := root.tryGet(t, path)
			requireFileError(t, err, errdefs.Invalid, words)
			requireFileError(t, root.tryPut(t, path, "x"), errdefs.Invalid, words)
		}
		_, err := root.tryGet(t, "/no/such")
		requireFileError(t, err, errdefs.NotFound, "/no/such: no such file")
	})
	t.Run("an upload that fails leaves the old file", func(t *testing.T) {
		root.put(t, "/run/kept/file", "old")
		broken := io.MultiReader(noise(1<<20), iotest.ErrReader(errors.New("gone")))
		require.Error(t, root.Write(ctx, "/run/kept/file", 0, broken))
		child.eval(t, `os.mkdir('/srv/small'); import ctypes; assert ctypes.CDLL(None).mount(b'none', b'/srv/small', b'tmpfs', 0, b'size=64k') == 0`)
		root.put(t, "/srv/small/file", "old")
		requireFileError(t, root.tryPut(t, "/srv/small/file", noiseText(100<<10)), errdefs.DiskFull, "/srv/small/file: no space left in the guest")
		for _, dir := range []string{"/run/kept", "/srv/small"} {
			require.Equal(t, []any{"old", []string{"file"}}, []any{root.get(t, dir+"/file"), root.names(t, dir)})
		}
	})
	t.Run("directories are listed, moved and removed", func(t *testing.T) {
		require.Len(t, root.names(t, "/srv/many"), 1500)
		require.Equal(t, []string{"fifo", "link", "real"}, root.names(t, "/srv/odd"))
		require.NoError(t, root.Move(ctx, "/srv/odd", "/dev/shm/across/odd"))
		require.Equal(t, "through", root.get(t, "/dev/shm/across/odd/link"))
		require.Equal(t, api.TypeOther, root.entry(t, "/dev/shm/across/odd/fifo").Type)
		require.NoError(t, root.Mkdir(ctx, "/srv/made/too"))
		require.Empty(t, root.names(t, "/srv/made/too"))
		requireFileError(t, root.Move(ctx, "/srv/new", "/srv/made"), errdefs.Conflict, "not empty")
		require.NoError(t, root.Remove(ctx, "/srv/made"))
		require.ErrorIs(t, root.Remove(ctx, "/srv/made"), errdefs.NotFound)
		require.ErrorIs(t, root.Remove(ctx, "/srv/odd"), errdefs.NotFound)
		require.ErrorIs(t, root.Remove(ctx, "/"), errdefs.Invalid)
	})
	t.Run("an archive stays in its directory", func(t *testing.T) {
		require.NoError(t, user.Extract(ctx, "unpacked", tarOfHeaders(t,
			tar.Header{Name: "ro/", Typeflag: tar.TypeDir, Mode: 0o555}, tar.Header{Name: "ro/run", Mode: 0o4755, Uid: 7})))
		run := root.entry(t, "/home/user/unpacked/ro/run")
		require.Equal(t, []any{"user", uint32(0o755), uint32(0o555)}, []any{run.Owner, run.Mode, user.entry(t, "unpacked/ro").Mode})
		escape := tarOfHeaders(t, tar.Header{Name: "out", Typeflag: tar.TypeSymlink, Linkname: "/etc"}, tar.Header{Name: "out/escaped"})
		requireFileError(t, root.Extract(ctx, "/srv/in", escape), errdefs.Invalid, "leads out of /srv/in")
		require.NotContains(t, root.names(t, "/etc"), "escaped")
		requireFileError(t, root.Extract(ctx, "/srv/in", noise(2048)), errdefs.Invalid, "not an uncompressed tar")
	})
	t.Run("a watch follows a tree until it is gone", func(t *testing.T) {
		root.put(t, "/srv/watched/old/file", "")
		next, stop := iter.Pull2(root.Watch(ctx, "/srv/watched", true))
		defer stop()
		expect := func(events ...string) {
			t.Helper()
			for _, wanted := range events {
				event, err, _ := next()
				require.NoError(t, err)
				require.Equal(t, wanted, strings.TrimSpace(event.Type+" "+strings.TrimPrefix(event.Path, "/srv/watched/")))
			}
		}
		expect("ready")
		root.put(t, "/srv/watched/old/file", "again")
		expect("modified old/file")
		require.NoError(t, root.Move(ctx, "/srv/new", "/srv/watched/new"))
		expect("created new", "created new/deep", "created new/deep/empty")
		root.put(t, "/srv/watched/new/deep/put", "text")
		expect("created new/deep/put")
		child.eval(t, `with open('/srv/watched/old/file', 'a') as f: f.write('x')`)
		expect("modified old/file")
		require.NoError(t, root.Remove(ctx, "/srv/watched/old"))
		expect("removed old/file", "removed old")
		require.NoError(t, root.Move(ctx, "/srv/watched", "/srv/gone"))
		expect("removed /srv/watched")
		_, err, _ := next()
		requireFileError(t, err, errdefs.NotFound, "removed or moved")
	})
}

func TestTransfersOutliveABranchAndAPause(t *testing.T) {
	testenv.Slow(t)
	source, ctx := shared.one(t), within(t)
	// More than all the buffers on the way hold, so that both transfers are under way in the guest.
	files, content := source.filesAs(""), noiseText(24<<20)
	files.put(t, "/srv/down", content)
	files.put(t, "/srv/up", "old")
	download, err := files.Open(ctx, "/srv/down")
	require.NoError(t, err)
	defer download.Close()
	next, stop := iter.Pull2(files.Watch(ctx, "/srv", false))
	defer stop()
	_, err, _ = next()
	require.NoError(t, err)
	body, upload := io.Pipe()
	uploaded := make(chan error, 1)
	go func() { uploaded <- files.Write(ctx, "/srv/up", 0, body) }()
	send := func(part string) {
		_, err := io.WriteString(upload, part)
		require.NoError(t, err)
	}

	send(content[:16<<20])
	child := source.fork(t, 1)[0].filesAs("")
	send(content[16<<20 : 20<<20])
	source.do(t, shared.Pause)
	source.do(t, shared.Resume)
	send(content[20<<20:])
	require.NoError(t, errors.Join(upload.Close(), <-uploaded))

	received, err := io.ReadAll(download)
	require.NoError(t, err)
	require.True(t, string(received) == content, "the download differs")
	require.True(t, files.get(t, "/srv/up") == content, "the upload differs")
	event, err, _ := next()
	require.Equal(t, []any{nil, "modified", "/srv/up"}, []any{err, event.Type, event.Path})
	require.Equal(t, []any{"old", []string{"down", "up"}}, []any{child.get(t, "/srv/up"), child.names(t, "/srv")}, "the child's half of the upload is dropped")
}
