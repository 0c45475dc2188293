package image

import (
	"context"
	"net/http"
	"time"

	"github.com/forkd/forkd/core/base/stall"
	"github.com/forkd/forkd/core/errdefs"
)

// stallTimeout ends a download that has stopped, but never one that is only slow.
var stallTimeout = time.Minute

// download returns the body at address, of at most limit bytes.
func download(ctx context.Context, address string, limit int64) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, errdefs.Invalid.Errorf("cannot download: %w", err)
	}
	response, err := (&http.Client{Transport: stall.Transport{Network: http.DefaultTransport, Timeout: stallTimeout}}).Do(request)
	if err != nil {
		return nil, errdefs.Unavailable.Errorf("%w", err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, errdefs.Unavailable.Errorf("%s answered %s", request.URL.Redacted(), response.Status)
	}
	body, err := readAtMost(response.Body, limit)
	if err != nil {
		return nil, errdefs.Unavailable.Errorf("%s: %w", request.URL.Redacted(), err)
	}
	return body, nil
}
