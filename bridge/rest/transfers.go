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

type transferHandlers struct{ engine *engine.Engine }

// A tenant could otherwise make the daemon call any address, and with the daemon's own credentials.
func (h transferHandlers) addRoutes(m *mux) {
	snapshots := h.engine.Snapshots
	register(m, route{"push", http.MethodPost, pushPath, "Store a snapshot in S3 or a registry, with progress as JSON lines", 0}.adminOnly(m),
		func(ctx context.Context, in *snapshotCall[api.PushRequest]) (*huma.StreamResponse, error) {
			return h.transfer(in.Body.URL, in.Body.Access, func(t snapshot.Transfer) (snapshot.Summary, error) {
				t.Verify = in.Body.Verify
				return snapshots.Transfers.Push(ctx, in.Tag, t)
			})
		})
	register(m, route{"pull", http.MethodPost, pullPath, "Add a stored snapshot, with progress as JSON lines", 0}.adminOnly(m),
		func(ctx context.Context, in *body[api.PullRequest]) (*huma.StreamResponse, error) {
			return h.transfer(in.Body.URL, in.Body.Access, func(t snapshot.Transfer) (snapshot.Summary, error) {
				t.Lazy = in.Body.Lazy
				summary, err := snapshots.Transfers.Pull(ctx, in.Body.Tag, in.Body.Replace, t)
				return h.engine.Builds.Localize(ctx, summary), err
			})
		})
	for _, path := range []string{pushPath, pullPath} {
		m.api.OpenAPI().Paths[path].Post.Responses["200"].Content = m.streamOf(linesType, api.TransferEvent{})
	}
}

func (h transferHandlers) transfer(url string, given *api.StoreAccess, run func(snapshot.Transfer) (snapshot.Summary, error)) (_ *huma.StreamResponse, err error) {
	t := snapshot.Transfer{URL: url, Progress: &transfer.Progress{}}
	if given != nil {
		t.Access = objstore.Access{Endpoint: given.Endpoint, Region: given.Region, Key: given.Key, Secret: given.Secret, Token: given.Token}
	} else if t.Access, err = objstore.FindAccess(url, h.engine.Config.S3); err != nil {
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
