package e2e

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/guest/wire"
)

// misdeed is what a stand-in agent does once it has been greeted.
type misdeed func(conn net.Conn, reader *wire.Reader, session uint64)

func repeatedly(data func(session uint64) []byte) misdeed {
	return func(conn net.Conn, _ *wire.Reader, session uint64) {
		for err := error(nil); err == nil; {
			_, err = conn.Write(data(session))
		}
	}
}

func garbage(uint64) []byte {
	data := make([]byte, 64<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

var misdeeds = map[string]misdeed{
	"garbage": repeatedly(garbage),
	"huge frames": repeatedly(func(uint64) []byte {
		return append(binary.LittleEndian.AppendUint32(nil, 1<<31), make([]byte, 1<<20)...)
	}),
	"a flood of replies": repeatedly(func(session uint64) []byte {
		frame, _ := wire.Frame(session, &wire.Reply{Id: 1 << 60})
		return bytes.Repeat(frame, 1000)
	}),
	"output without end": func(conn net.Conn, reader *wire.Reader, session uint64) {
		for request := new(wire.Request); reader.Message(session, request) == nil; {
			output := &wire.Output{Offset: request.GetRead().GetOffset(), Chunks: []*wire.Chunk{{Data: make([]byte, wire.MaxData)}}}
			frame, _ := wire.Frame(session, &wire.Reply{Id: request.GetId(), Result: &wire.Reply_Output{Output: output}})
			_, _ = conn.Write(frame)
		}
	},
	"no reply":    func(conn net.Conn, _ *wire.Reader, _ uint64) { _, _ = io.Copy(io.Discard, conn) },
	"no greeting": nil,
}

// standIn takes the place of a sandbox's agent from its next connection on, and counts those.
func standIn(t *testing.T, b box, act misdeed) (connections *atomic.Int64) {
	sockets, _ := filepath.Glob(instanceOf(*b.Pid) + "/jail/channel.sock")
	path := append(sockets, instanceOf(*b.Pid)+"/channel.sock")[0]
	require.NoError(t, os.Remove(path))
	socket, err := fsutil.ListenUnix(path)
	require.NoError(t, err)
	defer socket.Close()
	listener, err := net.FileListener(socket)
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	connections = new(atomic.Int64)
	serve := func(conn net.Conn) {
		defer conn.Close()
		if testenv.Hypervisor() == "firecracker" {
			_, _ = bufio.NewReader(conn).ReadString('\n')
			fmt.Fprintln(conn, "OK 1")
		}
		reader := wire.NewReader(conn, wire.MaxRequest)
		hello, _ := reader.Hello()
		if connections.Add(1); act == nil {
			_, _ = io.Copy(io.Discard, conn)
			return
		}
		_, _ = conn.Write(hello.Bytes())
		act(conn, reader, hello.Session)
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go serve(conn)
		}
	}()
	return connections
}

func TestMisbehavingAgentHarmsOnlyItsOwnSandbox(t *testing.T) {
	testenv.NotInLab(t)
	testenv.WithoutRaceDetector(t)
	d := newDaemon(t, "FORKD_NETWORK=none")
	boxes := d.spawn(t, len(misdeeds)+1)
	bystander, rogues := boxes[0], map[string]box{}
	bystander.eval(t, "kept = 1")
	d.signal(t, syscall.SIGTERM)
	connections := map[string]*atomic.Int64{}
	for name, act := range misdeeds {
		rogues[name] = boxes[1+len(rogues)]
		connections[name] = standIn(t, rogues[name], act)
	}
	require.NoError(t, d.serve())

	calls, giveUp := context.WithCancel(within(t))
	defer giveUp()
	outcomes := make(chan error, len(rogues))
	for name, rogue := range rogues {
		go func() {
			outcomes <- failure(d.Exec(calls, rogue.ID, api.ExecRequest{Args: []string{"true"}, TimeoutSecs: new(0.0)}))
		}()
		eventually(t, "the agent with "+name+" is called", func() bool { return connections[name].Load() > 0 })
	}
	require.Equal(t, "1", bystander.fork(t, 1)[0].eval(t, "kept"))
	// The host needs no agent to save a guest or to end it.
	var pauses sync.WaitGroup // together, since each waits for a flush that never comes
	for name, rogue := range rogues {
		if name == "no greeting" || !testenv.InLab() {
			pauses.Go(func() {
				paused, err := d.Pause(calls, rogue.ID)
				assert.Equal(t, []any{nil, "paused"}, []any{err, paused.State}, name)
				if name == "no reply" {
					assert.Contains(t, paused.Warning, "may be behind")
				}
			})
		}
	}
	pauses.Wait()
	for _, rogue := range rogues {
		rogue.kill(t)
		require.Error(t, <-outcomes)
	}
	require.Equal(t, "1", bystander.eval(t, "kept"))
	_, peak, _ := strings.Cut(procText(t, d.process.Process.Pid, "status"), "VmHWM:")
	var peakKiB int
	_, err := fmt.Sscan(peak, &peakKiB)
	require.NoError(t, err)
	require.Less(t, peakKiB>>10, 200)
}
