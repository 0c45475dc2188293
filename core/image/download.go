package image

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/forkd/forkd/core/errdefs"
)

// stallTimeout ends a download that has stopped, but never one that is only slow.
var stallTimeout = time.Minute

// download returns the body at address, of at most limit bytes.
func download(ctx context.Context, address string, limit int64) ([]byte, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stalled := fmt.Errorf("the server sent nothing for %s", stallTimeout)
	watchdog := time.AfterFunc(stallTimeout, func() { cancel(stalled) })
	defer watchdog.Stop()

	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, errdefs.Invalid.Errorf("cannot download: %w", err)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, errdefs.Unavailable.Errorf("%w", err)
	}
	defer release(response.Body)
	if response.StatusCode != http.StatusOK {
		return nil, errdefs.Unavailable.Errorf("%s answered %s", request.URL.Redacted(), response.Status)
	}
	body, err := readAtMost(watchedReader{response.Body, watchdog}, limit)
	if err != nil {
		return nil, errdefs.Unavailable.Errorf("%s: %w", request.URL.Redacted(), err)
	}
	return body, nil
}

type watchedReader struct {
	source   io.Reader
	watchdog *time.Timer
}

func (r watchedReader) Read(p []byte) (int, error) {
	r.watchdog.Reset(stallTimeout)
	return r.source.Read(p)
}
