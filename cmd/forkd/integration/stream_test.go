package integration

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/errdefs"
)

func TestStreams(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"each line arrives as it is written": func(t *testing.T, d *daemon) {
			s := stream(t, d, d.Start(), "echo first; cat >&2; printf last; exit 3", message{"stdin": true})
			s.Until("first\n") // the command cannot end before its input has
			s.Write("reply\n")
			s.Send(message{"type": "close_stdin"})
			assert.Equal(t, 3, s.ExitCode())
			assert.Equal(t, []string{"first\nlast", "reply\n"}, []string{s.Stdout(), string(s.Streams[api.StreamStderr])})
		},
		"input that is sent again is not repeated": func(t *testing.T, d *daemon) {
			b := d.Start()
			s := stream(t, d, b, "cat", message{"stdin": true})
			s.Write("abc")
			s.Until("abc")
			again := open(t, d, b, message{"type": "attach", "process": s.Process.ID, "input_offset": 1})
			again.Write("bcde")
			again.Send(message{"type": "close_stdin"})
			assert.Zero(t, again.ExitCode())
			assert.Equal(t, "abcde", again.Stdout())
		},
		"a signal, a kill and a timeout each end it": func(t *testing.T, d *daemon) {
			b := d.Start()
			for status, order := range map[int]message{-15: {"type": "signal", "signal": "term"}, -9: {"type": "kill"}} {
				s := stream(t, d, b, "sleep infinity", nil)
				s.Send(order)
				assert.Equal(t, []any{status, false}, []any{s.ExitCode(), s.Last.TimedOut})
			}
			assert.True(t, stream(t, d, b, "sleep infinity", message{"timeout_secs": 1}).End().TimedOut)
		},
		"code has a stream for its value and one for its error": func(t *testing.T, d *daemon) {
			b := d.Start()
			s := open(t, d, b, message{"type": "start", "code": "print('text'); 5"})
			assert.Equal(t, []any{true, "text\n", "5"}, []any{s.End().HasResult, s.Stdout(), string(s.Streams[api.StreamResult])})
			s = open(t, d, b, message{"type": "start", "code": "raise ValueError('bad')"})
			assert.Equal(t, []any{1, "ValueError: bad"}, []any{s.ExitCode(), string(s.Streams[api.StreamError])})
		},
		"nothing is lost or repeated, whatever happens to the sandbox": func(t *testing.T, d *daemon) {
			b := d.Start()
			s := stream(t, d, b, "cat", message{"stdin": true, "ack": true})
			process, err := d.Process(t.Context(), b.ID, s.Process.ID)
			require.NoError(t, err)
			var child box
			var whole string
			for i, disturb := range []func(){
				func() { s.Resume(dial(t, d, b)) },
				func() { b.Branch("saved"); child = b.Fork() },
				func() { b.Pause(); b.Resume() },
				func() { b.Pause(); s.Resume(dial(t, d, b)) },
				func() { b.VM().BreakChannel() },
				func() { d.RestartDaemon(); s.Resume(dial(t, d, b)) },
			} {
				// The second half is still on its way during the disturbance.
				read, unread := fmt.Sprintln("read", i), fmt.Sprintln("unread", i)
				require.NoError(t, failure(process.Send(t.Context(), api.InputRequest{Data: []byte(read)})))
				s.Until(whole + read)
				require.NoError(t, failure(process.Send(t.Context(), api.InputRequest{Data: []byte(unread)})))
				whole += read + unread
				disturb()
			}
			s.Send(message{"type": "close_stdin"})
			assert.Equal(t, []any{0, uint64(0), whole}, []any{s.ExitCode(), s.Lost, s.Stdout()})
			open(t, d, child, message{"type": "attach", "process": s.Process.ID}).Until("unread 1")

			waiting := stream(t, d, b, "sleep infinity", nil)
			b.Rollback("saved")
			assert.Equal(t, errdefs.RolledBack, waiting.End().Code)
			assert.Equal(t, errdefs.RolledBack, open(t, d, b, message{"type": "attach", "process": s.Process.ID, "epoch": 0}).End().Code)
		},
	})
}

func TestStreamMistakes(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		b := d.Start()
		for cause, first := range map[string]message{
			"first message":    {"type": "ack"},
			"no type":          {},
			`"comand"`:         {"type": "start", "comand": "ls"},
			"name a program":   {"type": "start"},
			"code excludes":    {"type": "start", "code": "1", "cwd": "/"},
			"cols and rows":    {"type": "start", "args": []string{"true"}, "pty": message{"cols": 0, "rows": 1}},
			"timeout_secs":     {"type": "start", "args": []string{"true"}, "timeout_secs": -1},
			"never ran":        {"type": "attach", "process": "p-1"},
			"an id looks like": {"type": "attach", "process": "12"},
			"message_bytes":    {"type": "start", "code": strings.Repeat("#", 1<<20)},
		} {
			assert.Contains(t, text(open(t, d, b, first).End().Error), cause)
		}
		process := stream(t, d, b, "sleep infinity", nil).Process.ID
		for cause, next := range map[string]message{
			"TERM": {"type": "signal", "signal": "NOPE"}, "no terminal": {"type": "resize", "cols": 1, "rows": 1}, "unexpected": {"type": "start"},
		} {
			s := open(t, d, b, message{"type": "attach", "process": process})
			s.Send(next)
			assert.Contains(t, text(s.End().Error), cause)
			assert.Equal(t, errdefs.Invalid, s.Last.Code)
		}
		assert.Contains(t, text(open(t, d, b, message{"type": "attach", "process": process, "offset": uint64(1)}).End().Error), "has written 0")

		for _, path := range []string{"/v1/events", "/v1/sandboxes/" + b.ID + "/stream"} {
			for header, want := range map[[2]string]int{
				{"Origin", d.URL()}:                  http.StatusSwitchingProtocols,
				{"Origin", "http://other.example"}:   http.StatusForbidden,
				{"Origin", "null"}:                   http.StatusForbidden,
				{"Host", "rebound.example"}:          http.StatusForbidden,
				{"Authorization", "Bearer mistaken"}: http.StatusUnauthorized,
			} {
				_, reply := d.Websocket(path, header[:]...)
				assert.Equal(t, want, reply.Status, header)
			}
			conn, _ := d.Websocket(path, "Authorization", "", "Sec-Websocket-Protocol", "forkd.v1, forkd.token."+d.Token)
			assert.Equal(t, "forkd.v1", conn.Subprotocol())
		}
		_, reply := d.Websocket("/v1/sandboxes/sb-0/stream")
		assert.Equal(t, http.StatusNotFound, reply.Status)
	})
}

func TestEvents(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		conn, _ := d.Websocket("/v1/events")
		expect := func(lines ...string) {
			for _, want := range lines {
				var event api.Event
				require.NoError(t, conn.ReadJSON(&event))
				if event.Sandbox != nil {
					event.Type += " " + event.Sandbox.State
				}
				require.Equal(t, want, strings.TrimSpace(event.Type+" "+event.ID+event.Tag))
			}
		}
		expect("ready")
		b := d.Start()
		expect("sandbox.created running " + b.ID)
		b.Pause()
		expect("sandbox.changed paused " + b.ID)
		b.Branch("saved")
		expect("snapshot.created saved", "sandbox.changed paused "+b.ID)
		b.Resume()
		expect("sandbox.changed running " + b.ID)
		b.VM().Kill("a crash")
		expect("sandbox.changed failed " + b.ID)
		b.Kill()
		expect("sandbox.removed " + b.ID)
		require.NoError(t, d.DeleteSnapshot(t.Context(), "saved", client.DeleteOptions{}))
		expect("snapshot.removed saved")
	})
}
