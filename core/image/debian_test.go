package image

import (
	"archive/tar"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
)

func assertNothingLeft(t *testing.T, store *Store) {
	t.Helper()
	assert.Empty(t, namesIn(t, store.blobs))
	assert.Empty(t, namesIn(t, store.assets))
	workspaces, err := filepath.Glob(filepath.Join(workspaceParent(), store.workspacePrefix()+"*"))
	require.NoError(t, err)
	assert.Empty(t, workspaces)
}

func TestEmptyStoreSaysToRunSetup(t *testing.T) {
	store := newStore(t)
	_, kernelErr := store.Kernel()
	_, imageErr := store.PythonImage()
	for _, err := range []error{kernelErr, imageErr} {
		assert.ErrorIs(t, err, errdefs.NotFound)
		assert.ErrorContains(t, err, "`forkd setup`")
	}
}

func TestConcurrentCallersShareOneBuild(t *testing.T) {
	calls := fakeMmdebstrap(t, emit(t, kernelTree(t)))
	store := newStore(t)
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			_, err := store.EnsureKernel(t.Context(), Options{})
			assert.NoError(t, err)
		})
	}
	callers.Wait()
	assert.Equal(t, 1, strings.Count(string(readFile(t, calls)), kernelPackage))
	kernel, err := store.Kernel()
	require.NoError(t, err)
	assert.Equal(t, "6.12.0-test", kernel.Release)
	assert.Equal(t, fakeELF, readFile(t, store.Path(kernel.ELF)))
	assert.True(t, isBzImage(readFile(t, store.Path(kernel.BzImage))))
}

func TestDamageIsMendedByBuildingAgain(t *testing.T) {
	store, kernel := storeWithKernel(t)
	for _, damage := range []func() error{
		func() error { return os.Remove(store.Path(kernel.ELF)) },
		func() error { return os.WriteFile(filepath.Join(store.assets, kernelRecord), []byte("{"), 0o644) },
	} {
		require.NoError(t, damage())
		_, err := store.Kernel()
		require.ErrorIs(t, err, errdefs.NotFound)
		again, err := store.EnsureKernel(t.Context(), Options{})
		require.NoError(t, err)
		assert.Equal(t, kernel, again)
	}
}

func TestImageKeepsOwnersModesLinksAndTimes(t *testing.T) {
	tree := tarball(t,
		tarEntry{Header: tar.Header{Name: "./home/user/", Typeflag: tar.TypeDir, Mode: 0o700, Uid: 1000, Gid: 1001}},
		tarEntry{tar.Header{Name: "./bin/sudo", Mode: 0o4755, ModTime: time.Unix(0x60000000, 0)}, []byte("program")},
		tarEntry{Header: tar.Header{Name: "./bin/hard", Typeflag: tar.TypeLink, Linkname: "./bin/sudo"}},
		tarEntry{Header: tar.Header{Name: "./bin/soft", Typeflag: tar.TypeSymlink, Linkname: "sudo"}},
	)
	store := newStore(t)
	var progress []string
	var built Image
	t.Run("build", func(t *testing.T) {
		fakeMmdebstrap(t, "printf 'noise\\nI: extracting archives...\\n' >&2\n"+emit(t, tree))
		var err error
		built, err = store.EnsurePythonImage(t.Context(), Options{Progress: func(line string) { progress = append(progress, line) }})
		require.NoError(t, err)
	})
	assert.Equal(t, []string{"Python image: unpacking"}, progress)
	assert.Contains(t, built.Env, "LANG=C.UTF-8")

	root := store.Path(built.Root)
	e2fs(t, "e2fsck", "-fn", root)
	assert.Regexp(t, `(?s)Mode: +04755.*Links: 2.*mtime: 0x60000000`, e2fs(t, "debugfs", "-R", "stat /bin/hard", root))
	assert.Regexp(t, `(?s)Mode: +0700.*User: +1000 +Group: +1001`, e2fs(t, "debugfs", "-R", "stat /home/user", root))
	assert.Contains(t, e2fs(t, "debugfs", "-R", "stat /bin/soft", root), `link dest: "sudo"`)
}

func TestFailedBuildNamesTheCauseAndLeavesNothing(t *testing.T) {
	tree := kernelTree(t)
	for cause, script := range map[string]string{
		"E: Unable to locate package": "mkdir $TMPDIR/root; echo 'E: Unable to locate package' >&2; seq 100 >&2; exit 1",
		"its last words":              emit(t, tree[:700]) + "; printf 'its last words' >&2; exit 1",
		"exit status 3":               emit(t, tree) + "; exit 3",
		"invalid tar header":          "yes",
		"holds no /boot/vmlinuz":      emit(t, tarball(t)),
	} {
		fakeMmdebstrap(t, script)
		store := newStore(t)
		_, err := store.EnsureKernel(t.Context(), Options{})
		assert.ErrorContains(t, err, cause)
		assertNothingLeft(t, store)
	}
}

func TestCancelledBuildStopsEveryProcess(t *testing.T) {
	for name, trap := range map[string]string{"willing": "", "deaf": "trap '' TERM"} {
		t.Run(name, func(t *testing.T) {
			override(t, &stopGrace, 100*time.Millisecond)
			// The lock is free only when the stand-in and its child have both gone.
			alive := writeTemp(t, nil)
			fakeMmdebstrap(t, fmt.Sprintf("%s\nexec 9<'%s'; flock 9; mkdir $TMPDIR/root\n"+
				"sleep 600 &\necho 'I: extracting archives' >&2; wait", trap, alive))
			store := newStore(t)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			_, err := store.EnsurePythonImage(ctx, Options{Progress: func(string) { cancel() }})
			assert.ErrorIs(t, err, context.Canceled)
			assertNothingLeft(t, store)

			patience, stop := context.WithTimeout(t.Context(), time.Minute)
			defer stop()
			lock, err := fsutil.Lock(patience, alive)
			require.NoError(t, err)
			require.NoError(t, lock.Close())
		})
	}
}

func TestNextBuildClearsWhatAKilledOneLeft(t *testing.T) {
	fakeMmdebstrap(t, emit(t, kernelTree(t)))
	store := newStore(t)
	partial := filepath.Join(store.blobs, stagingPrefix+"1")
	require.NoError(t, os.WriteFile(partial, nil, 0o600))
	abandoned, err := store.newWorkspace()
	require.NoError(t, err)
	require.NoError(t, os.Mkdir(filepath.Join(abandoned.Name(), "root"), 0o755))
	require.NoError(t, abandoned.Close())
	inUse, err := store.newWorkspace()
	require.NoError(t, err)
	defer os.Remove(inUse.Name())
	defer inUse.Close()

	_, err = store.EnsureKernel(t.Context(), Options{})
	require.NoError(t, err)
	assert.NoFileExists(t, partial)
	assert.NoDirExists(t, abandoned.Name())
	assert.DirExists(t, inUse.Name())
}

func TestWorkspaceWithAMountIsKept(t *testing.T) {
	workspace, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	point := filepath.Join(workspace, "my root", "dev")
	require.NoError(t, os.MkdirAll(point, 0o755))
	override(t, &mountTable, writeTemp(t, fmt.Appendf(nil, "udev %s/my\\040root/dev devtmpfs rw 0 0\n", workspace)))
	assert.ErrorContains(t, removeWorkspace(workspace), point+" is mounted")
	assert.DirExists(t, point)

	override(t, &mountTable, writeTemp(t, fmt.Appendf(nil, "udev %s-other devtmpfs rw 0 0\n", workspace)))
	assert.NoError(t, removeWorkspace(workspace))
	assert.NoDirExists(t, workspace)
}

func TestMirrorIncludesSecurityUpdates(t *testing.T) {
	calls := fakeMmdebstrap(t, emit(t, kernelTree(t)))
	store := newStore(t)
	_, err := store.EnsureKernel(t.Context(), Options{DebianMirror: "mirror.example/debian"})
	assert.ErrorIs(t, err, errdefs.Invalid)
	_, err = store.EnsureKernel(t.Context(), Options{DebianMirror: "http://mirror.example/debian/"})
	require.NoError(t, err)
	assert.Contains(t, string(readFile(t, calls)), "deb http://mirror.example/debian-security bookworm-security main")
}
