package client

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

// Snapshots lists the snapshots that have all the key=value labels.
func (c *Client) Snapshots(ctx context.Context, labels ...string) ([]api.Snapshot, error) {
	return call[[]api.Snapshot](ctx, c.transport, http.MethodGet, snapshots+"?"+url.Values{"label": labels}.Encode(), nil)
}

// SnapshotsWithSizes is Snapshots that also measures what each takes on the daemon's disk.
func (c *Client) SnapshotsWithSizes(ctx context.Context, labels ...string) ([]api.Snapshot, error) {
	return call[[]api.Snapshot](ctx, c.transport, http.MethodGet, snapshots+"?"+url.Values{"label": labels, "sizes": {"true"}}.Encode(), nil)
}

// CreateSnapshot boots a parent and saves it.
func (c *Client) CreateSnapshot(ctx context.Context, request api.SnapshotRequest) (api.Snapshot, error) {
	return call[api.Snapshot](ctx, c.transport, http.MethodPost, snapshots, request)
}

// SnapshotInfo describes a snapshot.
func (c *Client) SnapshotInfo(ctx context.Context, tag string) (api.SnapshotDetail, error) {
	return call[api.SnapshotDetail](ctx, c.transport, http.MethodGet, snapshots+segment(tag)+"/info", nil)
}

// DeleteOptions say what becomes of a snapshot's descendants. With neither, having any is a conflict.
type DeleteOptions struct{ Cascade, Force bool }

// DeleteSnapshot deletes a snapshot. Its children run on.
func (c *Client) DeleteSnapshot(ctx context.Context, tag string, options DeleteOptions) error {
	return c.transport.do(ctx, http.MethodDelete, fmt.Sprintf("%s%s?cascade=%t&force=%t", snapshots, segment(tag), options.Cascade, options.Force), nil)
}

// DeleteSnapshots deletes those that have all the key=value labels, and returns their tags.
func (c *Client) DeleteSnapshots(ctx context.Context, options DeleteOptions, labels ...string) ([]string, error) {
	query := url.Values{"label": labels, "cascade": {fmt.Sprint(options.Cascade)}, "force": {fmt.Sprint(options.Force)}}
	return call[[]string](ctx, c.transport, http.MethodDelete, snapshots+"?"+query.Encode(), nil)
}

// Compact copies a snapshot to one that has no chain.
func (c *Client) Compact(ctx context.Context, tag, to string) (api.Snapshot, error) {
	return call[api.Snapshot](ctx, c.transport, http.MethodPost, snapshots+segment(tag)+"/compact", api.CompactRequest{To: to})
}

// Upload sends a tar for a build, and returns its id.
func (c *Client) Upload(ctx context.Context, archive io.Reader) (string, error) {
	reply, err := call[api.Upload](ctx, c.transport, http.MethodPost, "/v1/uploads", archive)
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
		if lines.Decode(&event) != nil || event.Type == api.BuildDone || event.Type == api.BuildError {
			return event, nil //nolint:nilerr // the caller takes the stream up again
		}
		if _, err := io.WriteString(log, event.Text); err != nil {
			return event, err
		}
		*offset = max(*offset, event.Offset)
	}
}

// Pack streams a snapshot as one file. Reading fails if the stream is cut short. Close it.
func (c *Client) Pack(ctx context.Context, tag string) (io.ReadCloser, error) {
	return c.transport.open(ctx, snapshots+segment(tag)+"/pack")
}

// UnpackOptions say what to call a pack's snapshot.
type UnpackOptions struct {
	// Tag defaults to the one in the pack.
	Tag string
	// Replace takes the tag from a snapshot that has it, once the pack has proved good.
	Replace bool
}

// Unpack adds a pack's snapshot.
func (c *Client) Unpack(ctx context.Context, pack io.Reader, options UnpackOptions) (snapshot api.Snapshot, err error) {
	query := url.Values{"tag": {options.Tag}, "replace": {fmt.Sprint(options.Replace)}}
	return call[api.Snapshot](ctx, c.transport, http.MethodPost, snapshots+"/unpack?"+query.Encode(), pack)
}

// Push stores a snapshot, and returns the last event. progress may be nil.
func (c *Client) Push(ctx context.Context, tag string, request api.PushRequest, progress func(api.TransferEvent)) (api.TransferEvent, error) {
	return c.transport.transfer(ctx, snapshots+segment(tag)+"/push", request, progress)
}

// Pull adds a stored snapshot, and returns the last event. progress may be nil.
func (c *Client) Pull(ctx context.Context, request api.PullRequest, progress func(api.TransferEvent)) (api.TransferEvent, error) {
	return c.transport.transfer(ctx, snapshots+"/pull", request, progress)
}

func (t *transport) transfer(ctx context.Context, path string, request any, progress func(api.TransferEvent)) (event api.TransferEvent, err error) {
	response, err := t.send(ctx, http.MethodPost, path, nil, request)
	if err != nil {
		return event, err
	}
	defer response.Body.Close()
	for lines := json.NewDecoder(response.Body); ; {
		switch err := lines.Decode(&event); {
		case err != nil:
			return event, errdefs.Unavailable.Errorf("the transfer broke off, and the next one carries on from there: %w", err)
		case event.Type == api.TransferDone:
			return event, nil
		case event.Type == api.TransferError:
			return event, &api.Error{Message: event.Error, Code: event.Code}
		case progress != nil:
			progress(event)
		}
	}
}
