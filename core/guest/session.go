package guest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

// errBroken means that a session ended with a request unanswered.
var errBroken = errors.New("the channel to the guest broke")

// session is one connection to the agent, on which requests are multiplexed.
type session struct {
	conn   net.Conn
	number uint64
	agent  uint64
	outbox chan []byte
	ended  context.Context
	end    context.CancelCauseFunc
	lastID atomic.Uint64

	mu      sync.Mutex
	waiting map[uint64]chan *wire.Reply
	muted   bool
}

// openSession greets the agent on conn, which it owns from here on. The session ends with lifetime at the latest.
func openSession(ctx, lifetime context.Context, conn net.Conn) (*session, error) {
	s := &session{
		conn:    conn,
		number:  newID(),
		outbox:  make(chan []byte),
		waiting: map[uint64]chan *wire.Reply{},
	}
	reader := wire.NewReader(conn, wire.MaxReply)
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	err := s.greet(reader)
	if !stop() {
		err = errors.New("the agent did not answer")
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	s.ended, s.end = context.WithCancelCause(context.Background())
	unwatch := context.AfterFunc(lifetime, func() { s.close(context.Cause(lifetime)) })
	context.AfterFunc(s.ended, func() { unwatch() })
	go s.receive(reader)
	go s.send()
	return s, nil
}

func (s *session) greet(reader *wire.Reader) error {
	if _, err := s.conn.Write(wire.Hello{Version: wire.Version, Session: s.number}.Bytes()); err != nil {
		return err
	}
	for {
		hello, err := reader.Hello()
		switch {
		case err != nil:
			return err
		case hello.Session != s.number:
			continue
		case hello.Version > wire.Version:
			return errdefs.Unsupported.Errorf("the guest speaks agent protocol %d and this forkd only %d: upgrade forkd",
				hello.Version, wire.Version)
		}
		s.agent = hello.Agent
		return nil
	}
}

func (s *session) close(cause error) {
	s.end(fmt.Errorf("%w: %w", errBroken, cause))
	s.conn.Close()
}

// send writes for all callers, so that one who gives up never leaves half a frame.
func (s *session) send() {
	for {
		select {
		case frame := <-s.outbox:
			if _, err := s.conn.Write(frame); err != nil {
				s.close(err)
			}
		case <-s.ended.Done():
			return
		}
	}
}

func (s *session) receive(reader *wire.Reader) {
	for replies := uint64(1); ; replies++ {
		reply := new(wire.Reply)
		err := reader.Message(s.number, reply)
		if err == nil && replies > s.lastID.Load() { // or a flood would keep this busy for ever
			err = errors.New("the agent sent more replies than there were requests")
		}
		if err != nil {
			s.close(err)
			return
		}
		if waiter := s.forget(reply.GetId()); waiter != nil {
			waiter <- reply
		}
	}
}

func (s *session) forget(id uint64) chan *wire.Reply {
	s.mu.Lock()
	defer s.mu.Unlock()
	waiter := s.waiting[id]
	delete(s.waiting, id)
	return waiter
}

// mute drops every reply but a Sync's, for the rest of the session.
func (s *session) mute() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.muted = true
	clear(s.waiting)
}

func (s *session) roundTrip(ctx context.Context, request *wire.Request) (*wire.Reply, error) {
	waiter := make(chan *wire.Reply, 1)
	request.Id = s.lastID.Add(1)
	s.mu.Lock()
	if !s.muted || request.GetSync() != nil {
		s.waiting[request.Id] = waiter
	}
	s.mu.Unlock()
	defer s.forget(request.Id)

	frame, err := wire.Frame(s.number, request)
	if err != nil {
		return nil, errdefs.Invalid.Errorf("encoding a request to the guest: %w", err)
	}
	if len(frame) > wire.MaxRequest {
		return nil, errdefs.TooLarge.Errorf("the request is over the guest's limit of %d MiB", wire.MaxRequest>>20)
	}
	for outbox := s.outbox; ; outbox = nil {
		select {
		case outbox <- frame:
		case reply := <-waiter:
			return reply, nil
		case <-s.ended.Done():
			return nil, context.Cause(s.ended)
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// newID is random, so that it cannot meet an id that a guest inherited from its parent.
func newID() uint64 { return rand.Uint64() | 1 }
