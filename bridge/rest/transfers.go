package rest

import (
	"context"
	"encoding/json"
	"net/http"
	"reflect"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/snapshot/transfer"
)

const (
	pushPath, pullPath = snapshotPath + "/push", "/v1/snapshots/pull"
	progressInterval   = 500 * time.Millisecond
)

type pushInput struct {
	Tag  string `path:"tag"`
	Body api.PushRequest
}

// A tenant could otherwise make the daemon call any address, and with the daemon's own credentials.
func (s *server) transferRoutes() {
	snapshots := s.Engine.Snapshots
	register(s, route{"push", http.MethodPost, pushPath, "Store a snapshot in S3 or a registry, with progress as JSON lines", 0}.adminOnly(s),
		func(ctx context.Context, in *pushInput) (*huma.StreamResponse, error) {
			return s.transfer(in.Body.URL, in.Body.Access, func(t snapshot.Transfer) (snapshot.Summary, error) {
				t.Verify = in.Body.Verify
				return snapshots.Push(ctx, in.Tag, t)
			})
		})
	register(s, route{"pull", http.MethodPost, pullPath, "Add a stored snapshot, with progress as JSON lines", 0}.adminOnly(s),
		func(ctx context.Context, in *body[api.PullRequest]) (*huma.StreamResponse, error) {
			return s.transfer(in.Body.URL, in.Body.Access, func(t snapshot.Transfer) (snapshot.Summary, error) {
				t.Lazy = in.Body.Lazy
				summary, err := snapshots.Pull(ctx, in.Body.Tag, in.Body.Replace, t)
				return s.Engine.Builds.Localize(ctx, summary), err
			})
		})
	document := s.api.OpenAPI()
	event := document.Components.Schemas.Schema(reflect.TypeFor[api.TransferEvent](), true, "")
	for _, path := range []string{pushPath, pullPath} {
		document.Paths[path].Post.Responses["200"].Content = map[string]*huma.MediaType{buildLogType: {Schema: event}}
	}
}

func (s *server) transfer(url string, given *api.StoreAccess, run func(snapshot.Transfer) (snapshot.Summary, error)) (_ *huma.StreamResponse, err error) {
	t := snapshot.Transfer{URL: url, Progress: &transfer.Progress{}}
	if given != nil {
		t.Access = objstore.Access{Endpoint: given.Endpoint, Region: given.Region, Key: given.Key, Secret: given.Secret, Token: given.Token}
	} else if t.Access, err = objstore.FindAccess(url, s.Engine.Config.S3); err != nil {
		return nil, err
	}
	return download(buildLogType, func(reply *lateReply) (err error) {
		report := func(event api.TransferEvent) error {
			defer reply.flush()
			event.TotalBytes, event.DoneBytes, event.MovedBytes = t.Progress.Total.Load(), t.Progress.Done.Load(), t.Progress.Moved.Load()
			return json.NewEncoder(reply).Encode(event)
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
				} else if reply.begun {
					return report(api.TransferEvent{Type: api.TransferError, Error: err.Error(), Code: errdefs.ClassOf(err)})
				}
				return err
			}
		}
	}), nil
}
