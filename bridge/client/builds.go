package client

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

// Upload sends a tar for a build, and returns its id.
func (c *Client) Upload(ctx context.Context, archive io.Reader) (string, error) {
	reply, err := exchange[api.Upload](ctx, c.transport, http.MethodPost, "/v1/uploads", nil, archive)
	return reply.Upload, err
}

// FollowBuild writes the log of a tag's latest build, and returns its outcome. It takes up a stream that breaks.
func (c *Client) FollowBuild(ctx context.Context, tag string, log io.Writer) (api.Snapshot, error) {
	const resumeDelay = time.Second
	for offset := int64(0); ; time.Sleep(resumeDelay) {
		stream, err := c.transport.open(ctx, fmt.Sprintf("%s%s/log?offset=%d", snapshots, segment(tag), offset))
		if err != nil {
			return api.Snapshot{}, err
		}
		last, err := copyLog(log, stream, &offset)
		stream.Close()
		switch {
		case err != nil:
			return api.Snapshot{}, err
		case last.Type == api.BuildDone && last.Snapshot != nil:
			return *last.Snapshot, nil
		case last.Type == api.BuildError:
			return api.Snapshot{}, &api.Error{Message: last.Error, Code: cmp.Or(last.Code, errdefs.Internal)}
		case ctx.Err() != nil:
			return api.Snapshot{}, context.Cause(ctx)
		}
	}
}

// copyLog returns the last event, or none if the stream broke before it.
func copyLog(log io.Writer, stream io.Reader, offset *int64) (api.BuildEvent, error) {
	for lines := json.NewDecoder(stream); ; {
		var event api.BuildEvent
		if !decoded(lines, &event) || event.Type == api.BuildDone || event.Type == api.BuildError {
			return event, nil
		}
		if _, err := io.WriteString(log, event.Text); err != nil {
			return event, err
		}
		*offset = max(*offset, event.Offset)
	}
}

func decoded(lines *json.Decoder, event *api.BuildEvent) bool { return lines.Decode(event) == nil }
