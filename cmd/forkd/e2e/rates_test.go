package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// askVMM returns what a VMM itself says of its devices.
func askVMM(t testing.TB, b box) string {
	pid := *b.refresh(t).Pid
	socket := instanceOf(pid) + "/jail/control.sock"
	if !fsutil.Exists(socket) {
		socket = instanceOf(pid) + "/control.sock"
	}
	if testenv.Hypervisor() == "qemu" {
		return procText(t, pid, "cmdline")
	}
	conn, err := fsutil.DialUnix(within(t), socket)
	require.NoError(t, err)
	defer conn.Close()
	transport := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return conn, nil }}
	reply, err := (&http.Client{Transport: transport}).Get("http://firecracker/vm/config")
	require.NoError(t, err)
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	require.NoError(t, err)
	return string(text)
}

// requireSlowWrites has a bound that no slow host can miss: a rate makes work take at least so long.
func requireSlowWrites(t testing.TB, b box, writes, size int, atLeast time.Duration) {
	began := time.Now()
	b.eval(t, fmt.Sprintf(`import mmap, os
file, block = os.open("/srv/file", os.O_WRONLY | os.O_CREAT | os.O_DIRECT), mmap.mmap(-1, %d)
for _ in range(%d): os.write(file, block)`, size, writes))
	require.GreaterOrEqual(t, time.Since(began), atLeast)
}

func TestRates(t *testing.T) {
	testenv.SlowInLab(t)
	const diskBytes, networkBytes = "1310720", "786432"
	args, wanted := []string{"fork", "--json", "--disk-mib-per-sec", "1.25"}, []string{diskBytes}
	if testenv.Hypervisor() == "firecracker" {
		args, wanted = append(args, "--network-mib-per-sec", "0.75"), append(wanted, networkBytes)
	} else {
		_, err := shared.Spawn(within(t), api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{NetworkMiBPerSec: new(1.0)}})
		require.ErrorIs(t, err, errdefs.Unsupported)
		require.ErrorContains(t, err, "cannot enforce network_mib_per_sec")
	}
	require.Contains(t, shared.forkd("fork", "--disk-iops", "-1").stderr, "disk_iops")
	var spawned []api.Sandbox
	require.NoError(t, json.Unmarshal([]byte(shared.ok(t, args...)), &spawned))
	source := shared.own(t, spawned, nil)[0]
	require.Equal(t, 1.25, *source.DiskMiBPerSec)

	stranger := shared.childOf(t, source.branch(t))
	require.Nil(t, stranger.DiskMiBPerSec)
	forked, err := shared.Fork(within(t), source.ID, api.ChildOptions{DiskIOPS: new(int64(20))})
	child := shared.own(t, forked, err)[0]
	require.Equal(t, [2]any{1.25, int64(20)}, [2]any{*child.DiskMiBPerSec, *child.DiskIOPS})
	child.do(t, shared.Pause)
	child.do(t, shared.Resume)
	for _, rate := range wanted {
		require.Contains(t, askVMM(t, source), rate, "after its captures")
		require.Contains(t, askVMM(t, child), rate, "after a pause")
		require.NotContains(t, askVMM(t, stranger), rate, "a snapshot holds no rate")
	}
	// Four seconds' worth. Two may go in a burst, since Firecracker first refills a bucket when that is empty.
	requireSlowWrites(t, source, 20, 256<<10, 1500*time.Millisecond)
	requireSlowWrites(t, child, 80, 4096, 1500*time.Millisecond)
}
