package guest

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/guest/wire"
)

// standIn plays the agent on in-memory pipes. It belongs in a synctest bubble, where waiting costs no time.
type standIn struct {
	t *testing.T
	// answer may use the connection itself, and returns nil to send no reply.
	answer func(standInCall) *wire.Reply

	mu       sync.Mutex
	hello    wire.Hello
	dials    int
	requests []*wire.Request
}

type standInCall struct {
	*wire.Request
	conn    net.Conn
	session uint64
	// count is 1 for the first request that the agent receives.
	count int
}

func newStandIn(t *testing.T, answer func(standInCall) *wire.Reply) (*standIn, *Client) {
	agent := &standIn{t: t, answer: answer, hello: wire.Hello{Version: wire.Version, Agent: 1}}
	client := NewClient(agent.dial)
	t.Cleanup(func() {
		client.Close(errors.New("the test is over"))
		// A release in the background may be between two attempts, and the bubble's clock stops with the test.
		time.Sleep(time.Second)
	})
	return agent, client
}

func (a *standIn) dial(context.Context) (net.Conn, error) {
	host, guest := net.Pipe()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.dials++
	go a.serve(guest, a.hello)
	return host, nil
}

func (a *standIn) serve(conn net.Conn, hello wire.Hello) {
	defer conn.Close()
	reader := wire.NewReader(conn, wire.MaxRequest)
	greeting, err := reader.Hello()
	if err != nil {
		return
	}
	// As on a serial port, what was meant for others comes first.
	_, _ = conn.Write(append([]byte("half a frame"), hello.Bytes()...))
	hello.Session = greeting.Session
	_, _ = conn.Write(hello.Bytes())
	for {
		call := standInCall{Request: new(wire.Request), conn: conn, session: hello.Session}
		if reader.Message(call.session, call.Request) != nil {
			return
		}
		a.mu.Lock()
		a.requests = append(a.requests, call.Request)
		call.count = len(a.requests)
		a.mu.Unlock()
		if reply := a.answer(call); reply != nil {
			_, _ = conn.Write(call.frame(a.t, reply))
		}
	}
}

func (c standInCall) frame(t *testing.T, reply *wire.Reply) []byte {
	reply.Id = c.GetId()
	frame, err := wire.Frame(c.session, reply)
	require.NoError(t, err)
	return frame
}

// changeHello applies from the next connection on.
func (a *standIn) changeHello(hello wire.Hello) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.hello = hello
}

func (a *standIn) dialCount() int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.dials
}

func (a *standIn) received() []*wire.Request {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.requests)
}

func (a *standIn) startedJobs() (jobs []uint64) {
	for _, request := range a.received() {
		if start := request.GetStart(); start != nil {
			jobs = append(jobs, start.GetJob())
		}
	}
	return jobs
}

// printed answers for a job that prints text, three bytes a reply, and exits with 7.
func (c standInCall) printed(text string) *wire.Reply {
	if c.GetStart() == nil && c.GetRead() == nil {
		return &wire.Reply{}
	}
	from := int(c.GetRead().GetOffset())
	to := min(from+3, len(text))
	output := &wire.Output{Offset: uint64(from), Chunks: []*wire.Chunk{{Data: []byte(text[from:to])}}}
	if to == len(text) {
		output.Exit = &wire.Exit{Code: 7}
	}
	return &wire.Reply{Result: &wire.Reply_Output{Output: output}}
}
