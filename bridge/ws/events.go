package ws

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/event"
)

// Events sends what comes, changes and goes.
func (b Bridge) Events(w http.ResponseWriter, r *http.Request, encode func(event.Event) api.Event) {
	events, cancel := b.Engine.Events.Subscribe(tenant.Caller(r.Context()))
	defer cancel()
	if b.Engine.Cluster != nil {
		defer b.Engine.Cluster.Listen()()
	}
	conn := b.upgrade(w, r)
	if conn == nil {
		return
	}
	listen := func(context.Context) error {
		discard(conn)
		return errClientGone
	}
	b.converse(conn, listen, func(ctx context.Context) (err error) {
		for err = conn.SendJSON(api.Event{Type: "ready"}); err == nil; {
			select {
			case <-ctx.Done():
				return context.Cause(ctx)
			case next, open := <-events:
				if !open {
					return errdefs.Unavailable.Errorf("this reader fell %d events behind: connect again, and list what exists", event.Backlog)
				}
				err = conn.SendJSON(encode(next))
			}
		}
		return err
	})
}
