// Package streamtest is a client of …/stream for tests. It is written from docs/reference/streams.md, apart from the real ones.
package streamtest

import (
	"encoding/binary"
	"encoding/json"
	"maps"
	"strings"
	"testing"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
)

// Socket is one connection, and what it has received.
type Socket struct {
	*websocket.Conn
	Process api.Process
	Streams [api.StreamDisplay + 1][]byte
	Offset  uint64
	Lost    uint64
	Input   api.InputResult
	// Last is the exit or the error.
	Last *api.StreamReply

	t    testing.TB
	acks bool
}

// Message is sent as JSON.
type Message map[string]any

// Open returns after the daemon's first message.
func Open(t testing.TB, conn *websocket.Conn, first Message) *Socket {
	t.Helper()
	s := &Socket{Conn: conn, t: t, acks: first["ack"] == true}
	s.Offset, _ = first["offset"].(uint64)
	s.Send(first)
	s.Step()
	return s
}

// Start opens a stream to a new process, which must start.
func Start(t testing.TB, conn *websocket.Conn, args []string, options Message) *Socket {
	t.Helper()
	first := Message{"type": "start", "args": args}
	maps.Copy(first, options)
	s := Open(t, conn, first)
	require.Nil(t, s.Last, "it did not start")
	return s
}

// Send writes a control message.
func (s *Socket) Send(m Message) { require.NoError(s.t, s.WriteJSON(m)) }

// Write sends input.
func (s *Socket) Write(data string) {
	require.NoError(s.t, s.WriteMessage(websocket.BinaryMessage, append([]byte{api.StreamStdin}, data...)))
}

// Step reads one message.
func (s *Socket) Step() {
	s.t.Helper()
	require.Nil(s.t, s.Last, "it has ended, with %q and %q", s.Streams[0], s.Streams[1])
	kind, data, err := s.ReadMessage()
	require.NoError(s.t, err)
	if kind == websocket.BinaryMessage {
		require.Equal(s.t, s.Offset, binary.BigEndian.Uint64(data[1:]))
		s.Streams[data[0]] = append(s.Streams[data[0]], data[api.OutputHeaderBytes:]...)
		if s.Offset += uint64(len(data) - api.OutputHeaderBytes); s.acks {
			s.Send(Message{"type": "ack", "offset": s.Offset})
		}
		return
	}
	var reply api.StreamReply
	require.NoError(s.t, json.Unmarshal(data, &reply))
	switch reply.Type {
	case "attached":
		s.Process = *reply.Process
	case "gap":
		require.Equal(s.t, s.Offset, reply.From)
		s.Offset, s.Lost = reply.To, s.Lost+reply.To-reply.From
	case "input":
		s.Input = *reply.InputResult
	default:
		s.Last = &reply
	}
}

// Stdout is what has arrived so far.
func (s *Socket) Stdout() string { return string(s.Streams[api.StreamStdout]) }

// Until reads until stdout holds a text.
func (s *Socket) Until(text string) {
	s.t.Helper()
	for !strings.Contains(s.Stdout(), text) {
		s.Step()
	}
}

// End reads up to the exit or the error.
func (s *Socket) End() *api.StreamReply {
	s.t.Helper()
	for s.Last == nil {
		s.Step()
	}
	return s.Last
}

// ExitCode is End for a process that must exit.
func (s *Socket) ExitCode() int {
	s.t.Helper()
	require.Nil(s.t, s.End().Error)
	require.Equal(s.t, "exit", s.Last.Type)
	return s.Last.ExitCode
}

// Resume hangs up without a word, and attaches again where it was.
func (s *Socket) Resume(conn *websocket.Conn) {
	s.t.Helper()
	s.Close()
	s.Conn = Open(s.t, conn, Message{"type": "attach", "process": s.Process.ID, "offset": s.Offset, "epoch": s.Process.Epoch, "ack": s.acks}).Conn
}
