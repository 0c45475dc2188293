package rest

import (
	"bytes"
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/sandbox/outbox"
)

func addOutboxRoutes(m *mux, outboxes *outbox.Service) {
	registerJSON(m, route{"list-outbox", http.MethodGet, sandboxPath + "/outbox", "List the actions that a sandbox has released or queued", 0}, answering[sandboxInput](outboxes.List, each(encodeItem)))
	registerJSON(m, route{"release-outbox", http.MethodPost, sandboxPath + "/outbox/release", "Carry out queued actions, under the sandbox's network policy", 0},
		func(ctx context.Context, in *sandboxCall[*api.ReleaseRequest]) ([]api.OutboxItem, error) {
			items, err := outboxes.Release(ctx, in.ID, outbox.ReleaseSpec(valueOr(in.Body, api.ReleaseRequest{})))
			return encodeAll(items, encodeItem), err
		})
}

func encodeItem(item outbox.Item) api.OutboxItem {
	encoded := api.OutboxItem{
		Key: item.Key, Kind: "request", Method: item.Method, URL: item.URL,
		Outcome: string(item.Outcome), Attempts: item.Attempts, Status: nullIfZero(item.Status), Error: nullIfZero(item.Error),
	}
	if item.URL == "" {
		encoded.Kind, encoded.Message = "message", bytes.ToValidUTF8(item.Body, []byte("\ufffd"))
	}
	return encoded
}
