// Package inside serves the guest's own programs: the outbox, and forks from inside.
// They speak to the agent on a Unix socket, one line of JSON each way, and hold no token.
package inside

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	socketPath = "/run/forkd/socket"
	// maxRequest leaves room for an item's escapes.
	maxRequest = 8 * wire.MaxItemBytes
	// maxCallers bounds the agent's memory. Others wait in the socket's queue.
	maxCallers     = 2 * wire.MaxAsks
	requestTimeout = time.Minute
)

// PythonModule is the source of the guest's module forkd.
//
//go:embed forkd.py
var PythonModule []byte

type request struct {
	// Op is fork, wait, exit, request or message.
	Op          string            `json:"op"`
	Count       int               `json:"n,omitempty"`
	TimeoutSecs float64           `json:"timeout,omitempty"`
	Value       json.RawMessage   `json:"value,omitempty"`
	Error       string            `json:"error,omitempty"`
	Method      string            `json:"method,omitempty"`
	URL         string            `json:"url,omitempty"`
	Headers     map[string]string `json:"headers,omitempty"`
	Body        []byte            `json:"body,omitempty"`
}

type reply struct {
	Error string          `json:"error,omitempty"`
	Value json.RawMessage `json:"value"`
}

// Desk holds what the guest's programs have asked for, until the host comes for it. It is in the guest's memory, so a fork has it too.
type Desk struct {
	endOfWork func(pid int) func() *wire.Exit

	mu      sync.Mutex
	changed sync.Cond
	queue   []*wire.OutboxItem
	family
}

// NewDesk takes a function that gives the means to wait for the command or code that a process is part of, or nil.
func NewDesk(endOfWork func(pid int) func() *wire.Exit) *Desk {
	d := &Desk{endOfWork: endOfWork}
	d.changed.L = &d.mu
	return d
}

// Listen serves the socket in the background, to every user.
func (d *Desk) Listen() error {
	_ = os.Remove(socketPath) // an earlier worker's
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socketPath})
	if err != nil {
		return err
	}
	go func() {
		for callers := make(chan struct{}, maxCallers); ; {
			callers <- struct{}{}
			conn, err := listener.AcceptUnix()
			go func() {
				defer func() { <-callers }()
				if err == nil {
					d.serve(conn)
				} else {
					time.Sleep(time.Second)
				}
			}()
		}
	}()
	return os.Chmod(socketPath, 0o666)
}

func (d *Desk) serve(conn *net.UnixConn) {
	defer conn.Close()
	var asked request
	var value any
	var answer reply
	_ = conn.SetReadDeadline(time.Now().Add(requestTimeout))
	err := json.NewDecoder(io.LimitReader(conn, maxRequest)).Decode(&asked)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("the request is cut short, or over the limit of %d bytes", wire.MaxItemBytes)
	} else if err == nil {
		_ = conn.SetReadDeadline(time.Time{})
		value, err = d.carryOut(asked, conn)
	}
	if err == nil {
		answer.Value, err = json.Marshal(value)
	}
	if err != nil {
		answer.Error = err.Error()
	}
	_ = json.NewEncoder(conn).Encode(answer) // the caller may be gone
}

func (d *Desk) carryOut(asked request, conn *net.UnixConn) (any, error) {
	gone := make(chan struct{})
	go func() {
		defer close(gone)
		_, _ = io.Copy(io.Discard, conn)
	}()
	switch asked.Op {
	case "request":
		return d.enqueue(&wire.OutboxItem{Method: asked.Method, Url: asked.URL, Headers: asked.Headers, Body: asked.Body})
	case "message":
		return d.enqueue(&wire.OutboxItem{Body: asked.Value})
	case "fork":
		return d.fork(asked.Count, d.endOfWork(peerOf(conn)))
	case "wait":
		return d.wait(asked.TimeoutSecs, gone)
	case "exit":
		err := d.exit(&wire.ChildResult{Value: asked.Value, Error: asked.Error})
		if err == nil {
			<-gone // the code that follows is the parent's
		}
		return nil, err
	}
	return nil, fmt.Errorf("there is no operation %.40q", asked.Op)
}

func peerOf(conn *net.UnixConn) (pid int) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				pid = int(peer.Pid)
			}
		})
	}
	return pid
}

// randomBytes come from the kernel, since siblings share the state of the runtime's generator.
func randomBytes(count int) []byte {
	random := make([]byte, count)
	_, _ = unix.Getrandom(random, 0) // so few never fail
	return random
}
