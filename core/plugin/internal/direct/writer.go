// Package direct carries a gRPC service's calls on a plain socket.
//
// A spawn makes a dozen calls to plugins. Over HTTP/2 each wakes several threads on both sides, which
// costs more CPU than the work that it asks for. Here callers write for themselves, and share their writes.
package direct

import (
	"bytes"
	"net"
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/proto"
)

// Patience is the longest that an unhurried message waits for another to travel with.
const Patience = time.Second

// writer closes its connection when a write fails, which the reader then reports.
type writer struct {
	conn net.Conn

	mu      sync.Mutex
	queued  bytes.Buffer
	writing bool
	overdue *time.Timer
}

func (w *writer) send(message proto.Message, hurried bool) {
	w.mu.Lock()
	if _, err := protodelim.MarshalTo(&w.queued, message); err != nil {
		w.conn.Close()
	}
	if !hurried && w.overdue == nil {
		w.overdue = time.AfterFunc(Patience, w.flush)
	}
	w.mu.Unlock()
	if hurried {
		w.flush()
	}
}

// flush leaves the work to whoever is writing already.
func (w *writer) flush() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.writing {
		return
	}
	for w.writing = true; w.queued.Len() > 0; {
		taken := w.queued.Bytes()
		w.queued = bytes.Buffer{}
		w.mu.Unlock()
		if _, err := w.conn.Write(taken); err != nil {
			w.conn.Close()
		}
		w.mu.Lock()
	}
	if w.writing = false; w.overdue != nil {
		w.overdue.Stop()
		w.overdue = nil
	}
}
