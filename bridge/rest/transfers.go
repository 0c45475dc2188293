package rest

import (
	"context"
	"net/http"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/snapshot/transfer"
)

const (
	pushPath, pullPath = snapshotPath + "/push", "/v1/snapshots/pull"
	progressInterval   = 500 * time.Millisecond
)

// A tenant could otherwise make the daemon call any address, and with the daemon's own credentials.
func addTransferRoutes(m *mux, e *engine.Engine) {
	register(m, route{"push", http.MethodPost, pushPath, "Store a snapshot in S3 or a registry, with progress as JSON lines", 0}.with(m, adminOnly),
		func(ctx context.Context, in *snapshotCall[api.PushRequest]) (*huma.StreamResponse, error) {
			return streamTransfer(e, in.Body.URL, in.Body.Access, func(t snapshot.Transfer) (snapshot.Summary, error) {
				t.Verify = in.Body.Verify
				return e.Snapshots.Transfers.Push(ctx, in.Tag, t)
			})
		})
	register(m, route{"pull", http.MethodPost, pullPath, "Add a stored snapshot, with progress as JSON lines", 0}.with(m, adminOnly),
		func(ctx context.Context, in *body[api.PullRequest]) (*huma.StreamResponse, error) {
			return streamTransfer(e, in.Body.URL, in.Body.Access, func(t snapshot.Transfer) (snapshot.Summary, error) {
				t.Lazy = in.Body.Lazy
				summary, err := e.Snapshots.Transfers.Pull(ctx, in.Body.Tag, in.Body.Replace, t)
				return e.Builds.Localize(ctx, summary), err
			})
		})
	for _, path := range []string{pushPath, pullPath} {
		m.api.OpenAPI().Paths[path].Post.Responses["200"].Content = m.streamOf(linesType, api.TransferEvent{})
	}
}

// decodeStore uses the daemon's own credentials unless the caller has given any.
func decodeStore(e *engine.Engine, url string, given *api.StoreAccess) (t snapshot.Transfer, err error) {
	if t.URL, t.Progress = url, (&transfer.Progress{}); given == nil {
		t.Access, err = objstore.FindAccess(url, e.Config.S3)
	} else {
		t.Access = objstore.Access{Endpoint: given.Endpoint, Region: given.Region, Key: given.Key, Secret: given.Secret, Token: given.Token}
	}
	return t, err
}

func streamTransfer(e *engine.Engine, url string, given *api.StoreAccess, run func(snapshot.Transfer) (snapshot.Summary, error)) (*huma.StreamResponse, error) {
	t, err := decodeStore(e, url, given)
	if err != nil {
		return nil, err
	}
	return download(linesType, func(reply *server.LateReply) (err error) {
		report := func(event api.TransferEvent) error {
			event.TotalBytes, event.DoneBytes, event.MovedBytes = t.Progress.Total.Load(), t.Progress.Done.Load(), t.Progress.Moved.Load()
			return reply.Send(event)
		}
		var summary snapshot.Summary
		ended := make(chan error)
		go func() {
			var failure error
			summary, failure = run(t)
			ended <- failure
		}()
		for ticks := time.Tick(progressInterval); ; {
			select {
			case <-ticks:
				_ = report(api.TransferEvent{Type: api.TransferProgress}) // a client that is gone ends the transfer
			case err = <-ended:
				if err == nil {
					return report(api.TransferEvent{Type: api.TransferDone, Snapshot: new(encodeSnapshot(summary))})
				} else if reply.Begun {
					return report(api.TransferEvent{Type: api.TransferError, Error: err.Error(), Code: errdefs.ClassOf(err)})
				}
				return err
			}
		}
	}), nil
}

const (
	packPath, unpackPath = "/v1/snapshots/{tag}/pack", "/v1/snapshots/unpack"
	packType             = "application/zstd"
)

type unpackInput struct {
	Tag     string `query:"tag" doc:"Default: the tag that it was packed with"`
	Replace bool   `query:"replace" doc:"Take the tag from a snapshot that has it, once the pack has proved good"`
	rawRequest
}

func addPackRoutes(m *mux, e *engine.Engine) {
	register(m, route{"pack", http.MethodGet, packPath, "A snapshot with its whole chain, as one file", 0},
		func(ctx context.Context, in *snapshotInput) (*huma.StreamResponse, error) {
			manifest, err := e.Snapshots.Acquire(ctx, in.Tag)
			if err != nil {
				return nil, err
			}
			return download(packType, func(reply *server.LateReply) error {
				defer e.Snapshots.Release(ctx, manifest.Ref())
				return e.Snapshots.Transfers.Pack(ctx, manifest, reply)
			}), nil
		})
	registerJSON(m, route{"unpack", http.MethodPost, unpackPath, "Add the snapshot of a pack", http.StatusCreated}.with(m, streamed),
		func(ctx context.Context, in *unpackInput) (api.Snapshot, error) {
			if err := e.CheckUnpack(ctx); err != nil {
				return api.Snapshot{}, err
			}
			summary, err := e.Snapshots.Transfers.Unpack(ctx, in.Tag, in.Replace, in.request.Body)
			return encodeSnapshot(e.Builds.Localize(ctx, summary)), err
		})
	paths, stream := m.api.OpenAPI().Paths, m.streamOf(packType, nil)
	paths[packPath].Get.Responses["200"].Content = stream
	paths[unpackPath].Post.RequestBody = &huma.RequestBody{Required: true, Content: stream}
}
