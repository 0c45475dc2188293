package layers

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
)

func requireEnds(t *testing.T, pid int) {
	t.Helper()
	fd, err := unix.PidfdOpen(pid, 0)
	if errors.Is(err, unix.ESRCH) {
		return
	}
	require.NoError(t, err)
	defer unix.Close(fd)
	ready, err := 0, error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		ready, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 60_000)
	}
	require.Equal(t, 1, ready, "process %d still runs", pid)
}

// wait gives the reason why the disk "vm" was lost, or the error's text.
func (h *host) wait(ctx context.Context) <-chan string {
	answer, client := make(chan string, 1), h.StorageClient
	go func() {
		lost, err := client.Wait(ctx, &storage.Instance{Id: "vm"})
		if err != nil {
			answer <- err.Error()
			return
		}
		answer <- lost.GetReason()
	}()
	return answer
}

func TestHelperStaysWhileADiskIsOpenAndThenLeavesNothing(t *testing.T) {
	dataDir := filepath.Join(t.TempDir(), "a, b", strings.Repeat("long", 40))
	h := startHost(t, dataDir)
	require.NoError(t, os.MkdirAll(dataDir, 0o700))
	h.addLayer("base", 4*page, "b", 0)
	disk, pid := h.openDisk("vm", "base"), h.helperPid()

	h.process.Close()
	writePage(t, disk, "w", page)
	h.start()
	require.Equal(t, pid, h.helperPid())
	_, err := h.Probe(t.Context(), &storage.ProbeRequest{})
	require.NoError(t, err)

	require.NoError(t, disk.Close())
	h.process.Close()
	requireNothingLeft(t, h.spec)
	requireEnds(t, pid)

	h.spec.DataDir = filepath.Join(t.TempDir(), "moved")
	require.NoError(t, os.Rename(dataDir, h.spec.DataDir))
	h.start()
	disk = h.openDisk("vm")
	requirePage(t, disk, "b", 0)
	requirePage(t, disk, "w", page)
	require.NoError(t, disk.Close())
	h.process.Close()
}

func TestKilledHelperLosesTheVMAndNoWrite(t *testing.T) {
	h, ctx := startHost(t, t.TempDir()), t.Context()
	h.addLayer("base", 4*page, "b", 0)
	disk := h.openDisk("vm", "base")
	writePage(t, disk, "f", page)
	require.NoError(t, disk.Sync())
	h.export("lost")
	writePage(t, disk, "u", 2*page)
	lost := h.wait(ctx)

	h.killHelper()
	require.Contains(t, <-lost, "helper that served its disk has ended")
	_, err := disk.WriteAt(pageOf("x"), 0)
	require.Error(t, err)

	file, exported := h.export("restart")
	require.Equal(t, []layer.Extent{{Offset: page, Length: 2 * page}}, memory.DecodeExtents(exported.GetExtents()))
	requirePage(t, file, "f", page)
	requirePage(t, file, "u", 2*page)
	require.Contains(t, <-h.wait(ctx), "has ended", "sealing a disk does not bring its VM back")
	requirePage(t, h.openDisk("next", "base"), "b", 0)
	_, err = h.ReleaseDisk(ctx, &storage.Instance{Id: "vm"})
	require.NoError(t, err)
	require.NoDirExists(t, filepath.Join(h.spec.DataDir, "disks", "vm"))
}

func TestDeadHelpersMountGoesWithThePlugin(t *testing.T) {
	h := startHost(t, t.TempDir())
	h.addLayer("base", page, "b", 0)
	h.openDisk("vm", "base")
	h.killHelper()
	h.process.Close()
	requireNothingLeft(t, h.spec)
}

func TestWaitEndsWithTheDiskOrTheCaller(t *testing.T) {
	h := startHost(t, t.TempDir())
	h.addLayer("base", page, "b", 0)
	h.openDisk("vm", "base")
	ctx, cancel := context.WithCancel(t.Context())
	left, stayed := h.wait(ctx), h.wait(t.Context())
	h.export("one")
	cancel()
	require.Equal(t, context.Canceled.Error(), <-left)
	require.Empty(t, stayed)

	_, err := h.ReleaseDisk(t.Context(), &storage.Instance{Id: "vm"})
	require.NoError(t, err)
	require.Regexp(t, "released|has no disk", <-stayed)
	_, err = h.Wait(t.Context(), &storage.Instance{Id: "vm"})
	require.ErrorIs(t, err, errdefs.NotFound)
}

func TestProbeSaysWhyItCannotMount(t *testing.T) {
	dir := t.TempDir()
	backend := New(plugin.Env{DataDir: dir, StateDir: filepath.Join(dir, "absent")})
	_, err := backend.Probe(t.Context(), &storage.ProbeRequest{})
	require.ErrorIs(t, err, errdefs.Unsupported)
	require.ErrorContains(t, err, "needs FUSE")
	require.True(t, backend.(plugin.Detachable).Retire())
}
