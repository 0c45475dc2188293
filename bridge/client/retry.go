package client

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/http"
	"time"

	"github.com/forkd/forkd/bridge/api"
)

// retryFor is how long after a connection has broken its call is sent again.
const retryFor, retryDelay = 10 * time.Second, 200 * time.Millisecond

// errLost is wrapped by a failure after which the daemon may or may not have done the work.
var errLost = errors.New("the reply was lost")

type lostReply struct{ error }

func (e lostReply) Unwrap() []error { return []error{e.error, errLost} }

// callOnce is a POST that the daemon carries out at most once, so it is sent again if its reply is lost.
func callOnce[Reply any](ctx context.Context, c *Client, path string, request any) (reply Reply, err error) {
	body, err := encode(request)
	if err != nil {
		return reply, err
	}
	header := http.Header{api.IdempotencyKey: {rand.Text()}}
	send := func() (Reply, error) {
		return exchange[Reply](ctx, c, http.MethodPost, path, header, bytes.NewReader(body))
	}
	reply, err = send()
	if dial, failed := errors.AsType[*net.OpError](err); failed && dial.Op == "dial" {
		return reply, err
	}
	for began := time.Now(); errors.Is(err, errLost) && time.Since(began) < retryFor; {
		select {
		case <-ctx.Done():
			return reply, err
		case <-time.After(retryDelay):
		}
		reply, err = send()
	}
	return reply, err
}
