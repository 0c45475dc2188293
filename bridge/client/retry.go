package client

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/http"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/ctxutil"
)

// retryFor is how long after a connection has broken its call is sent again.
const retryFor, retryDelay = 10 * time.Second, 200 * time.Millisecond

// withdrawFor bounds the clean-up after a spawn or a fork was cancelled.
const withdrawFor = 30 * time.Second

// lostReply is a failure after which the daemon may or may not have done the work.
type lostReply struct{ error }

func (e lostReply) Unwrap() error { return e.error }

// callOnce is a POST that the daemon carries out at most once, so it is sent again if its reply is lost.
func callOnce[Reply any](ctx context.Context, t *transport, path string, request any) (reply Reply, err error) {
	return callWith[Reply](ctx, t, path, http.Header{api.IdempotencyKey: {rand.Text()}}, request)
}

// startChildren is callOnce for a spawn or a fork. If ctx ends it leaves no child, even if the reply was on its way.
func startChildren(ctx context.Context, c *Client, path string, request any) ([]api.Sandbox, error) {
	key := []string{rand.Text()}
	children, err := callWith[[]api.Sandbox](ctx, c.transport, path, http.Header{api.IdempotencyKey: key}, request)
	if err == nil || ctx.Err() == nil {
		return children, err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), withdrawFor)
	defer cancel()
	// The caller has more use for err than for a failure of the clean-up.
	unwanted, _ := callWith[[]api.Sandbox](ctx, c.transport, path, http.Header{api.IdempotencyKey: key, api.ReplayOnly: {"true"}}, request)
	for _, child := range unwanted {
		_ = c.Kill(ctx, child.ID)
	}
	return nil, err
}

func callWith[Reply any](ctx context.Context, t *transport, path string, header http.Header, request any) (reply Reply, err error) {
	reply, err = exchange[Reply](ctx, t, http.MethodPost, path, header, request)
	if dial, failed := errors.AsType[*net.OpError](err); failed && dial.Op == "dial" {
		return reply, err
	}
	for began := time.Now(); errors.As(err, new(lostReply)) && time.Since(began) < retryFor; {
		if ctxutil.Sleep(ctx, retryDelay) != nil {
			break
		}
		reply, err = exchange[Reply](ctx, t, http.MethodPost, path, header, request)
	}
	return reply, err
}
