package e2e

import (
	"bytes"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

func block(number int) string { return strings.Repeat(fmt.Sprintf("%07d\n", number), 8<<10) }

// blocksScript prints numbered blocks of 64 KiB, which is cheap for an emulated guest.
func blocksScript(count int) string {
	return fmt.Sprintf(`perl -e 'syswrite STDOUT, sprintf("%%07d\n", $_) x 8192 for 0..%d'`, count-1)
}

func blocks(count int) (script, want string) {
	var all strings.Builder
	for i := range count {
		all.WriteString(block(i))
	}
	return blocksScript(count), all.String()
}

func TestStreams(t *testing.T) {
	b := shared.one(t)

	t.Run("each line arrives as it is written", func(t *testing.T) {
		s := b.stream(t, `echo first; read x; echo "$x" >&2; printf last; exit 3`, message{"stdin": true})
		s.Until("first\n") // the command cannot end before it has had an answer to this
		s.Write("reply\n")
		require.Equal(t, 3, s.ExitCode())
		require.Equal(t, [2]string{"first\nlast", "reply\n"}, [2]string{s.Stdout(), string(s.Streams[api.StreamStderr])})
	})
	t.Run("every byte value passes both ways", func(t *testing.T) {
		var all []byte
		for i := range 256 {
			all = append(all, byte(i))
		}
		data := string(bytes.Repeat(all, 2<<10))
		s := b.stream(t, "cat", message{"stdin": true, "ack": true})
		for range 6 { // past the process's lead, so that acknowledgements must pass the input
			s.Write(data)
		}
		s.Send(message{"type": "close_stdin"})
		require.Zero(t, s.ExitCode())
		require.True(t, strings.Repeat(data, 6) == s.Stdout())
	})
	t.Run("stdin is empty by default, and unread input holds up nothing", func(t *testing.T) {
		require.Zero(t, b.stream(t, "cat", nil).ExitCode())
		s := b.stream(t, "echo ready; exec sleep 1000", message{"stdin": true})
		s.Until("ready")
		for range 6 {
			s.Write(strings.Repeat("x", 512<<10))
		}
		s.Send(message{"type": "signal", "signal": "term"})
		require.Equal(t, -15, s.ExitCode())
	})
	t.Run("input that is sent again is not repeated", func(t *testing.T) {
		s := b.stream(t, "cat", message{"stdin": true})
		s.Write("abc")
		s.Until("abc")
		again := b.open(t, message{"type": "attach", "process": s.Process.ID, "input_offset": 1})
		again.Write("bcde")
		again.Send(message{"type": "close_stdin"})
		require.Zero(t, again.ExitCode())
		require.Equal(t, "abcde", again.Stdout())
	})
	t.Run("a kill and a timeout reach all that it started", func(t *testing.T) {
		const script = `setsid bash -c 'trap "" TERM; echo ready; exec -a stubborn sleep 1000' & wait`
		s := b.stream(t, script, nil)
		s.Until("ready")
		s.Send(message{"type": "kill"})
		require.Equal(t, -9, s.ExitCode())
		require.False(t, s.Last.TimedOut)
		require.True(t, b.stream(t, script, message{"timeout_secs": 1}).End().TimedOut)
		require.Empty(t, b.try(t, "grep -ls '^stubborn' /proc/[0-9]*/cmdline").Stdout)
	})
	t.Run("a terminal", func(t *testing.T) {
		s := b.stream(t, `stty size; read x; stty size </dev/tty; trap 'echo caught; exit 4' INT; echo waiting; while :; do read -t 1 x; done`,
			message{"pty": api.Window{Cols: 100, Rows: 30}, "user": "user"})
		s.Until("30 100\r\n")
		s.Send(message{"type": "resize", "cols": 50, "rows": 20})
		s.Write("typed\n")
		s.Until("typed\r\n20 50\r\nwaiting")
		s.Write("\x03")
		require.Equal(t, 4, s.ExitCode())
		require.Contains(t, s.Stdout(), "caught")
	})
	t.Run("code streams, and is interrupted with its variables kept", func(t *testing.T) {
		s := b.open(t, message{"type": "start", "code": "kept = 5; print('looping')\nwhile True: pass"})
		s.Until("looping\n")
		s.Send(message{"type": "kill"})
		require.Equal(t, 1, s.ExitCode())
		require.Equal(t, "KeyboardInterrupt", string(s.Streams[api.StreamError]))
		s = b.open(t, message{"type": "start", "code": "kept"})
		require.True(t, s.End().HasResult)
		require.Equal(t, "5", string(s.Streams[api.StreamResult]))
	})
	t.Run("a stuck reader loses only its own stream, and is told", func(t *testing.T) {
		script, want := blocks(256)
		stuck := b.stream(t, "read x; "+script, message{"stdin": true, "ack": true})
		fast := b.open(t, message{"type": "attach", "process": stuck.Process.ID})
		fast.Write("go\n")
		require.Zero(t, fast.ExitCode())
		require.True(t, fast.Lost == 0 && fast.Stdout() == want)
		require.Zero(t, stuck.ExitCode())
		require.NotZero(t, stuck.Lost)
		require.Len(t, want, int(stuck.Lost)+len(stuck.Stdout()))
	})
	t.Run("processes are listed", func(t *testing.T) {
		running, err := shared.StartProcess(within(t), b.ID, api.ProcessRequest{Args: []string{"sleep", "1000"}})
		require.NoError(t, err)
		require.Equal(t, "sleep", b.sh(t, fmt.Sprintf("cat /proc/%d/comm", running.Pid)))
		missing, err := shared.StartProcess(within(t), b.ID, api.ProcessRequest{Args: []string{"nonesuch"}})
		require.NoError(t, err)
		require.Contains(t, text(missing.Exit.Error), "command not found")
		require.NoError(t, running.Kill(within(t)))
		list, err := shared.Processes(within(t), b.ID)
		require.NoError(t, err)
		require.Equal(t, [2]any{running.ID, -9}, [2]any{list[len(list)-2].ID, list[len(list)-2].Exit.ExitCode})
	})
}

func TestAStreamLosesAndRepeatsNothing(t *testing.T) {
	testenv.SlowInLab(t)
	d := newDaemon(t)
	b := d.one(t)
	script, want := blocks(160)
	s := b.stream(t, script, message{"ack": true})
	var child box
	var tag string
	for _, disturb := range []func(){
		func() { s.Resume(b.dial(t)) },
		func() { tag, child = b.branch(t), b.fork(t, 1)[0] },
		func() { b.do(t, d.Pause); b.do(t, d.Resume) },
		func() { b.do(t, d.Pause); s.Resume(b.dial(t)) },
		func() {
			d.signal(t, syscall.SIGKILL)
			require.NoError(t, d.serve())
			s.Resume(b.dial(t))
		},
	} {
		for goal := s.Offset + 1<<20; s.Offset < goal; {
			s.Step()
		}
		disturb()
	}
	require.Zero(t, s.ExitCode())
	require.True(t, s.Lost == 0 && s.Stdout() == want)

	inherited := child.open(t, message{"type": "attach", "process": s.Process.ID})
	require.Zero(t, inherited.ExitCode(), "a fork has the process too")
	require.True(t, strings.HasSuffix(inherited.Stdout(), want[len(want)-1<<20:]))

	waiting := b.stream(t, "sleep 1000", nil)
	_, err := d.Rollback(within(t), b.ID, tag)
	require.NoError(t, err)
	require.Equal(t, errdefs.RolledBack, waiting.End().Code)
	require.Equal(t, errdefs.RolledBack, b.open(t, message{"type": "attach", "process": s.Process.ID, "epoch": 0}).End().Code)
}

// These are the mistakes that only the agent can tell.
func TestStreamMistakes(t *testing.T) {
	testenv.NotInLab(t)
	b := shared.one(t)
	process := b.stream(t, "sleep 1000", nil).Process.ID
	require.Contains(t, text(b.open(t, message{"type": "attach", "process": "p-1"}).End().Error), "never ran")
	require.Contains(t, text(b.open(t, message{"type": "attach", "process": process, "offset": uint64(1)}).End().Error), "has written 0")
	s := b.open(t, message{"type": "attach", "process": process})
	s.Send(message{"type": "resize", "cols": 1, "rows": 1})
	require.Contains(t, text(s.End().Error), "no terminal")
	require.Equal(t, errdefs.Invalid, s.Last.Code)
}

func TestEvents(t *testing.T) {
	testenv.RequireVMs(t)
	events := make(chan string, 100)
	ctx := within(t)
	go func() {
		_ = shared.Events(ctx, func(event api.Event) error {
			if event.Sandbox != nil {
				event.Type += " " + event.Sandbox.State
			}
			events <- strings.TrimSpace(event.Type + " " + event.ID + event.Tag)
			return nil
		})
		close(events)
	}()
	require.Equal(t, "ready", <-events)
	b := shared.one(t)
	b.do(t, shared.Pause)
	tag := b.branch(t)
	b.kill(t)
	require.NoError(t, shared.DeleteSnapshot(ctx, tag, client.DeleteOptions{}))
	for _, want := range []string{
		"sandbox.created running " + b.ID, "sandbox.changed paused " + b.ID, "snapshot.created " + tag,
		"sandbox.changed paused " + b.ID, "sandbox.removed " + b.ID, "snapshot.removed " + tag,
	} {
		require.Equal(t, want, <-events)
	}
}
