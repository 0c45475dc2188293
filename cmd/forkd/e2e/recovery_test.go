package e2e

import (
	"bufio"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
)

const greeter = `import socket, threading
server = socket.create_server(("", 8000))
def greet():
    while True:
        with server.accept()[0] as conn: conn.sendall(b"hello\n")
threading.Thread(target=greet, daemon=True).start()`

func TestSandboxComesBackAsItWasWhenAllIsKilled(t *testing.T) {
	testenv.SlowInLab(t)
	d, canLimit := newLimitingDaemon(t)
	ctx := within(t)
	require.NoError(t, failure(d.CreateVolume(ctx, "data")))
	options := api.ChildOptions{
		TTLSecs: new(9000.0), IdlePauseSecs: new(8000.0), Labels: map[string]string{"a": "b"}, DiskIOPS: new(int64(5000)),
		Volumes: []api.Mount{{Name: "data", Path: "/data"}},
	}
	if canLimit {
		options.MemoryLimitMiB, options.CPULimit = new(int64(400)), new(1.0)
	}
	b := d.spawnFrom(t, "python", options)[0]
	b.eval(t, greeter+"\nopen('/data/file', 'w').write('kept')")
	port, err := d.Publish(ctx, b.ID, api.PortRequest{Port: 8000})
	require.NoError(t, err)
	stream := b.stream(t, "echo before; read line; echo $line", message{"stdin": true})
	stream.Until("before\n")
	settings := func() (api.Sandbox, string) {
		now := b.refresh(t)
		now.MemoryPrivateBytes, now.MemoryPSSBytes = 0, 0
		return now, procText(t, *b.Pid, "cgroup")
	}
	before, groups := settings()
	steps := b.history(t)

	for _, pid := range d.plugins() {
		require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	}
	d.signal(t, syscall.SIGKILL)
	require.NoError(t, d.serve())

	after, sameGroups := settings()
	require.Equal(t, []any{before, groups}, []any{after, sameGroups})
	require.Equal(t, []int{*b.Pid}, d.vmms())
	require.Len(t, b.history(t), 2)
	require.Equal(t, steps[0], b.history(t)[0])
	conn, err := net.Dial("tcp", port.HostAddr)
	require.NoError(t, err)
	defer conn.Close()
	expect(t, bufio.NewReader(conn), "hello")
	require.Equal(t, "'kept'", b.eval(t, "open('/data/file').read()"))
	stream.Resume(b.dial(t))
	stream.Write("after\n")
	require.Equal(t, []any{0, "before\nafter\n"}, []any{stream.ExitCode(), stream.Stdout()})
}

func TestStopLetsCallsInFlightFinish(t *testing.T) {
	testenv.NotInLab(t)
	d := newDaemon(t, "FORKD_NETWORK=none")
	b := d.one(t)
	ended := b.start(t, "sleep 2; echo finished")
	d.signal(t, syscall.SIGTERM)
	outcome := <-ended
	require.NoError(t, outcome.err)
	require.Equal(t, "finished\n", outcome.Stdout)
	require.Equal(t, []int{*b.Pid}, d.vmms())
}

func TestRecycledPidIsNeitherAdoptedNorKilled(t *testing.T) {
	testenv.NotInLab(t)
	d := newDaemon(t, "FORKD_NETWORK=none")
	b := d.one(t)
	d.signal(t, syscall.SIGKILL)
	require.NoError(t, syscall.Kill(*b.Pid, syscall.SIGKILL))
	stranger := exec.Command("sleep", "9000")
	require.NoError(t, stranger.Start())
	t.Cleanup(func() { _, _ = stranger.Process.Kill(), stranger.Wait() })
	records, _ := filepath.Glob(d.dir + "/run/hypervisor.*/vm-*")
	record, err := os.ReadFile(records[0])
	require.NoError(t, err)
	old := `"pid":` + strconv.Itoa(*b.Pid)
	require.Contains(t, string(record), old)
	require.NoError(t, os.WriteFile(records[0], []byte(strings.ReplaceAll(string(record), old, `"pid":`+strconv.Itoa(stranger.Process.Pid))), 0o600))

	require.NoError(t, d.serve())
	require.Equal(t, "failed", b.refresh(t).State)
	b.kill(t)
	require.True(t, isAlive(stranger.Process.Pid))
}
