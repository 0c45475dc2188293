package guest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// patience is how long a guest may stay silent when it owes an answer.
	patience = 60 * time.Second
	// greetingTimeout ends one attempt to connect. A Hello is lost if the agent dies with it.
	greetingTimeout = 10 * time.Second
	maxRedialDelay  = 20 * time.Millisecond
)

// Dialer opens the byte stream to one guest's agent.
type Dialer func(context.Context) (net.Conn, error)

// channel delivers requests to one guest. It connects on first use and again
// whenever its session breaks, and calls in flight carry on.
type channel struct {
	dial   Dialer
	closed context.Context
	close  context.CancelCauseFunc

	// turn is held to read or replace session. A channel, so that waiting can be cancelled.
	turn    chan struct{}
	session *session

	// successor is set before unparked ends.
	unparked  context.Context
	unpark    context.CancelCauseFunc
	successor *channel

	mu       sync.Mutex
	finished []uint64
	// suspensions counts those that have the turn or wait for it. resumed is the end of the last.
	suspensions  int
	resumed      time.Time
	stopDialling func()
}

// Close ends the connection. Calls in flight and later ones fail with cause.
func (c *channel) Close(cause error) { c.close(cause) }

// Suspend hangs up and holds calls back until resume is called. A snapshot
// needs this: it resets the guest's side of the channel without telling the host.
func (c *channel) Suspend(ctx context.Context) (resume func(), err error) {
	c.mu.Lock()
	c.suspensions++
	c.stopDialling()
	c.mu.Unlock()
	end := func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.suspensions, c.resumed = c.suspensions-1, time.Now()
	}
	select {
	case c.turn <- struct{}{}:
		if c.session != nil {
			c.session.close(errors.New("suspended for a snapshot"))
		}
		return func() { end(); <-c.turn }, nil
	case <-ctx.Done():
		end()
		return nil, context.Cause(ctx)
	}
}

// AwaitBoot returns once the agent answers, however long ctx lets that take.
func (c *channel) AwaitBoot(ctx context.Context) error {
	ctx, cancel := ctxutil.Either(ctx, c.closed)
	defer cancel()
	_, err := c.connect(ctx, 0)
	return err
}

// connect returns the live session, or opens one within limit (0 is none).
func (c *channel) connect(ctx context.Context, limit time.Duration) (*session, error) {
	began := time.Now()
	for delay := time.Millisecond; ; delay = min(2*delay, maxRedialDelay) {
		opened, err := c.tryConnect(ctx)
		c.mu.Lock()
		silence, suspended := min(time.Since(began), time.Since(c.resumed)), c.suspensions > 0
		c.mu.Unlock()
		switch {
		case err == nil || errors.Is(err, errdefs.Unsupported):
			return opened, err
		case c.closed.Err() != nil:
			return nil, context.Cause(c.closed)
		case limit > 0 && silence > limit && !suspended && ctx.Err() == nil:
			return nil, errdefs.Unavailable.Errorf("the guest has not answered for %s: %w", limit, err)
		}
		if err := ctxutil.Sleep(ctx, delay); err != nil {
			return nil, err
		}
	}
}

// tryConnect gives way to a suspension, which must not wait for a guest that says nothing.
func (c *channel) tryConnect(ctx context.Context) (opened *session, err error) {
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if c.closed.Err() != nil {
		return nil, context.Cause(c.closed)
	}
	if c.session != nil && c.session.ended.Err() == nil {
		return c.session, nil
	}
	ctx, cancel := context.WithTimeout(ctx, greetingTimeout)
	defer cancel()
	c.mu.Lock()
	if c.stopDialling = cancel; c.suspensions > 0 {
		cancel()
	}
	c.mu.Unlock()
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	defer func(began time.Time) { slog.Debug("guest greeting", "took", time.Since(began)) }(time.Now())
	conn, err := c.dial(ctx)
	if err == nil {
		c.session, err = openSession(ctx, c.closed, conn)
	}
	return c.session, err
}

// call sends request until it is answered, on as many sessions and clients as that takes.
func (c *channel) call(ctx context.Context, request *wire.Request) (*wire.Reply, error) {
	if slog.Default().Enabled(ctx, slog.LevelDebug) {
		defer func(began time.Time) {
			slog.Debug("guest call", "kind", strings.TrimPrefix(fmt.Sprintf("%T", request.GetOp()), "*wire.Request_"), "took", time.Since(began))
		}(time.Now())
	}
	request.Release = c.takeFinished()
	reply, err := c.deliver(ctx, request)
	for errors.Is(err, errParked) {
		var successor *channel
		if successor, err = c.awaitSuccessor(ctx); err == nil {
			c = successor
			reply, err = c.deliver(ctx, request)
		}
	}
	if err != nil {
		c.noteFinished(request.GetRelease()...)
		return nil, err
	}
	if reply.GetError() == "" {
		return reply, nil
	}
	switch reply.GetRefusal() {
	case wire.Refusal_REFUSAL_INVALID:
		return nil, errdefs.Invalid.Errorf("%.500s", reply.GetError())
	case wire.Refusal_REFUSAL_UNKNOWN_JOB:
		return nil, errdefs.Unavailable.Errorf("%w", errUnknownJob)
	}
	return nil, errdefs.Unavailable.Errorf("the guest's agent reports: %.500s", reply.GetError())
}

var errUnknownJob = errors.New("the guest's agent does not know the job: it was killed and has restarted")

func (c *channel) deliver(ctx context.Context, request *wire.Request) (*wire.Reply, error) {
	ctx, cancel := ctxutil.Either(ctx, c.closed)
	defer cancel()
	var sentTo *session
	for delay := time.Duration(0); ; delay = min(2*delay+time.Millisecond, maxRedialDelay) {
		if delay > 0 { // a guest that breaks every session must not make the host spin
			_ = ctxutil.Sleep(ctx, delay) // connect reports its end
		}
		current, err := c.connect(ctx, patience)
		if err != nil {
			return nil, err
		}
		// A new agent does not know whether the old one started the job.
		if sentTo != nil && sentTo.agent != current.agent && request.GetStart() != nil {
			return nil, errdefs.Unavailable.Errorf("the guest's agent was killed and has restarted; the call's outcome is lost")
		}
		sentTo = current
		if reply, err := current.roundTrip(ctx, request); !errors.Is(err, errBroken) {
			return reply, err
		}
	}
}

// callPromptly is call for a request that the agent answers without waiting for anything.
func (c *channel) callPromptly(ctx context.Context, request *wire.Request) (*wire.Reply, error) {
	ctx, cancel := withPatience(ctx, 0)
	defer cancel()
	return c.call(ctx, request)
}

func withPatience(ctx context.Context, work time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, work+patience,
		errdefs.Unavailable.Errorf("the guest is %s late with its answer", patience))
}

func (c *channel) takeFinished() []uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	jobs := c.finished
	c.finished = nil
	return jobs
}

func (c *channel) noteFinished(jobs ...uint64) {
	c = c.latest()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.finished = append(c.finished, jobs...)
}

// Ping asks the agent about the warm interpreter.
func (c *channel) Ping(ctx context.Context) (*wire.Pong, error) {
	reply, err := c.callPromptly(ctx, &wire.Request{Op: &wire.Request_Ping{Ping: &wire.Ping{}}})
	return reply.GetPong(), err
}

// SyncLast is Sync, and no other call is answered from its start on. Suspend must follow, after which they are sent again.
func (c *channel) SyncLast(ctx context.Context) error {
	current, err := c.connect(ctx, patience)
	if err != nil {
		return err
	}
	current.mute()
	_, err = current.roundTrip(ctx, &wire.Request{Op: &wire.Request_Sync{Sync: &wire.Sync{}}})
	return err
}
