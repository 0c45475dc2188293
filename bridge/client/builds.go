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
	response, err := c.send(ctx, http.MethodPost, "/v1/uploads", archive)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	var reply api.Upload
	err = json.NewDecoder(response.Body).Decode(&reply)
	return reply.Upload, err
}

// FollowBuild writes the log of a tag's latest build, and returns its outcome. It takes up a stream that breaks.
func (c *Client) FollowBuild(ctx context.Context, tag string, log io.Writer) (api.Snapshot, error) {
	const resumeDelay = time.Second
	for offset := int64(0); ; time.Sleep(resumeDelay) {
		response, err := c.send(ctx, http.MethodGet, fmt.Sprintf("%s%s/log?offset=%d", snapshots, segment(tag), offset), nil)
		if err != nil {
			return api.Snapshot{}, err
		}
		last, err := copyLog(log, response.Body, &offset)
		response.Body.Close()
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
