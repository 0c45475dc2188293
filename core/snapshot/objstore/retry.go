package objstore

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	attempts       = 7
	attemptTimeout = 2 * time.Minute
	// firstDelay doubles with each attempt.
	firstDelay = 100 * time.Millisecond
	// maxToldWait is the most that one call waits in all because the store has told it to. Such waits use up no attempt.
	maxToldWait = 10 * time.Minute
)

// retry never gives the class Unauthorized, which is about forkd's own token.
func retry[T any](ctx context.Context, s *Store, attempt func(context.Context) (T, error)) (result T, err error) {
	for failures, patience := 0, maxToldWait; ; {
		var told atomic.Int64
		bounded, cancel := context.WithTimeout(context.WithValue(ctx, retryAfterKey{}, &told), attemptTimeout)
		result, err = attempt(bounded)
		cancel()
		delay := time.Duration(told.Load())
		switch {
		case err == nil:
			return result, nil
		case ctx.Err() != nil:
			return result, context.Cause(ctx)
		case errors.Is(err, errdefs.Unavailable) && delay > patience:
			return result, fmt.Errorf("%s: %w; it asks to be left alone for %s", s.URL, err, delay)
		case errors.Is(err, errdefs.Unavailable) && delay > 0:
			patience -= delay
			delay += rand.N(time.Second) // or all workers would come back at once
		// Damage may have happened on the way, so it gets one more chance.
		case errors.Is(err, errdefs.Unavailable) && failures+1 < attempts, errors.Is(err, ErrDamaged) && failures == 0:
			delay = (firstDelay/2 + rand.N(firstDelay)) << failures
			failures++
		default:
			return result, fmt.Errorf("%s: %w", s.URL, err)
		}
		_ = ctxutil.Sleep(ctx, delay) // the next attempt finds out
	}
}

func (s *Store) do(ctx context.Context, attempt func(context.Context) error) error {
	_, err := retry(ctx, s, func(ctx context.Context) (struct{}, error) { return struct{}{}, attempt(ctx) })
	return err
}

type retryAfterKey struct{}

// retryAfterNoter passes a refusal's Retry-After on to retry, since neither client library shows it.
type retryAfterNoter struct{ http.RoundTripper }

func (n retryAfterNoter) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := n.RoundTripper.RoundTrip(request)
	if told, ok := request.Context().Value(retryAfterKey{}).(*atomic.Int64); ok && err == nil && response.StatusCode >= http.StatusBadRequest {
		header := response.Header.Get("Retry-After")
		if seconds, err := strconv.ParseUint(header, 10, 32); err == nil {
			told.Store(int64(time.Duration(seconds) * time.Second))
		} else if date, err := http.ParseTime(header); err == nil {
			told.Store(int64(time.Until(date).Round(time.Second)))
		}
	}
	return response, err
}

// network keeps a connection for each of a transfer's workers, and gives up on a silent server.
var network = func() http.RoundTripper {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost, transport.DisableCompression, transport.ResponseHeaderTimeout = 32, true, 30*time.Second
	return retryAfterNoter{transport}
}()
