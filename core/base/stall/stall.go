// Package stall ends downloads that have stopped, but never one that is only slow.
package stall

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/forkd/forkd/core/errdefs"
)

// Transport gives up on a server that stays silent for Timeout while it is waited for.
type Transport struct {
	Network http.RoundTripper
	Timeout time.Duration
}

// RoundTrip also watches each read of the reply's body.
func (t Transport) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(request.Context())
	stalled := errdefs.Unavailable.Errorf("the server sent nothing for %s", t.Timeout)
	watchdog := time.AfterFunc(t.Timeout, func() { cancel(stalled) })
	defer watchdog.Stop()
	response, err := t.Network.RoundTrip(request.WithContext(ctx))
	if err != nil {
		cancel(nil)
		return nil, err
	}
	response.Body = &watchedBody{response.Body, watchdog, t.Timeout, cancel}
	return response, nil
}

type watchedBody struct {
	body     io.ReadCloser
	watchdog *time.Timer
	timeout  time.Duration
	cancel   context.CancelCauseFunc
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.watchdog.Reset(b.timeout)
	defer b.watchdog.Stop()
	n, err := b.body.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = errdefs.Unavailable.Errorf("the download broke off: %w", err)
	}
	return n, err
}

func (b *watchedBody) Close() error {
	defer b.cancel(nil)
	return b.body.Close()
}
