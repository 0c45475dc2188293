package integration

import (
	"encoding/binary"
	"encoding/json"
	"maps"
	"net/http"
	"strings"
	"testing"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
)

// socket is a client of …/stream written from docs/streams.md, apart from the real ones.
type socket struct {
	*websocket.Conn
	t       testing.TB
	process api.Process
	streams [api.StreamDisplay + 1][]byte
	offset  uint64
	lost    uint64
	input   api.InputResult
	// last is the exit or the error.
	last *api.StreamReply
	acks bool
}

type message map[string]any

// open returns after the daemon's first message.
func open(t testing.TB, d *daemon, b box, first message) *socket {
	t.Helper()
	conn, reply := d.Websocket("/v1/sandboxes/" + b.ID + "/stream")
	require.Equal(t, http.StatusSwitchingProtocols, reply.Status)
	s := &socket{Conn: conn, t: t, acks: first["ack"] == true}
	s.offset, _ = first["offset"].(uint64)
	s.send(first)
	s.step()
	return s
}

func stream(t testing.TB, d *daemon, b box, script string, options message) *socket {
	t.Helper()
	first := message{"type": "start", "args": api.Shell(script)}
	maps.Copy(first, options)
	s := open(t, d, b, first)
	if s.last != nil {
		t.Fatalf("it did not start: %s", text(s.last.Error))
	}
	return s
}

func (s *socket) send(m message) { require.NoError(s.t, s.WriteJSON(m)) }

func (s *socket) write(data string) {
	require.NoError(s.t, s.WriteMessage(websocket.BinaryMessage, append([]byte{api.StreamStdin}, data...)))
}

func (s *socket) step() {
	s.t.Helper()
	require.Nil(s.t, s.last, "it has ended, with %q and %q", s.streams[0], s.streams[1])
	kind, data, err := s.ReadMessage()
	require.NoError(s.t, err)
	if kind == websocket.BinaryMessage {
		require.Equal(s.t, s.offset, binary.BigEndian.Uint64(data[1:]))
		s.streams[data[0]] = append(s.streams[data[0]], data[api.OutputHeaderBytes:]...)
		if s.offset += uint64(len(data) - api.OutputHeaderBytes); s.acks {
			s.send(message{"type": "ack", "offset": s.offset})
		}
		return
	}
	var reply api.StreamReply
	require.NoError(s.t, json.Unmarshal(data, &reply))
	switch reply.Type {
	case "attached":
		s.process = *reply.Process
	case "gap":
		require.Equal(s.t, s.offset, reply.From)
		s.offset, s.lost = reply.To, s.lost+reply.To-reply.From
	case "input":
		s.input = *reply.InputResult
	default:
		s.last = &reply
	}
}

func (s *socket) stdout() string { return string(s.streams[api.StreamStdout]) }

func (s *socket) until(text string) {
	s.t.Helper()
	for !strings.Contains(s.stdout(), text) {
		s.step()
	}
}

func (s *socket) end() *api.StreamReply {
	s.t.Helper()
	for s.last == nil {
		s.step()
	}
	return s.last
}

func (s *socket) exitCode() int {
	s.t.Helper()
	require.Equal(s.t, "exit", s.end().Type, text(s.last.Error))
	return s.last.ExitCode
}

// resume hangs up without a word, and attaches again where it was.
func (s *socket) resume(d *daemon, b box) {
	s.t.Helper()
	s.Close()
	s.Conn = open(s.t, d, b, message{"type": "attach", "process": s.process.ID, "offset": s.offset, "epoch": s.process.Epoch, "ack": s.acks}).Conn
}
