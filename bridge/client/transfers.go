package client

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

// Push stores a snapshot, and returns the last event. progress may be nil.
func (c *Client) Push(ctx context.Context, tag string, request api.PushRequest, progress func(api.TransferEvent)) (api.TransferEvent, error) {
	return c.transport.transfer(ctx, snapshots+segment(tag)+"/push", request, progress)
}

// Pull adds a stored snapshot, and returns the last event. progress may be nil.
func (c *Client) Pull(ctx context.Context, request api.PullRequest, progress func(api.TransferEvent)) (api.TransferEvent, error) {
	return c.transport.transfer(ctx, snapshots+"/pull", request, progress)
}

func (t *transport) transfer(ctx context.Context, path string, request any, progress func(api.TransferEvent)) (event api.TransferEvent, err error) {
	body, err := encode(request)
	if err != nil {
		return event, err
	}
	response, err := t.send(ctx, http.MethodPost, path, nil, bytes.NewReader(body))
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
