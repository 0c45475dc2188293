// Package ws serves the websockets, whose protocols docs/reference/streams.md gives. Its callers have checked the token.
package ws

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/gorilla/websocket"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/bridge/internal/wsconn"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/base/relay"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
)

const (
	// lingerTime is how long a client has to read the last of what was sent.
	lingerTime = 10 * time.Minute
	// farewellTime is the same for a daemon that is stopping.
	farewellTime = time.Second
)

// Bridge serves the websockets of one engine.
type Bridge struct {
	Engine *engine.Engine
	// Lifetime ends them all, and names their caller.
	Lifetime context.Context
	Screens  *Screens
}

// Check says why a request may not become a websocket, if so. Call it before the others.
func (b Bridge) Check(r *http.Request) error {
	if !websocket.IsWebSocketUpgrade(r) {
		return errdefs.Invalid.Errorf("this route is a websocket")
	}
	if err := server.CheckOrigin(r); err != nil {
		return err
	}
	// A page can have its own name resolve to loopback, and its origin then matches. It has no certificate for that name.
	local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	name := strings.ToLower((&url.URL{Host: r.Host}).Hostname())
	if r.TLS == nil && local != nil && client.IsLoopback(local.String()) && !client.IsLoopback(name) && !slices.Contains(b.Engine.Config.Hosts, name) {
		return errdefs.Forbidden.Errorf("the Host %.100q is not loopback: use 127.0.0.1, or add that name to `hosts` in the daemon's configuration", r.Host)
	}
	return nil
}

// upgrade has answered if it returns nil.
func (b Bridge) upgrade(w http.ResponseWriter, r *http.Request) *wsconn.Conn {
	upgrader := websocket.Upgrader{Subprotocols: []string{api.Subprotocol}, Error: func(w http.ResponseWriter, _ *http.Request, _ int, reason error) {
		server.WriteError(w, errdefs.Invalid.Errorf("%w", reason))
	}}
	socket, err := upgrader.Upgrade(w, r, nil)
	if err != nil {
		return nil
	}
	socket.SetReadLimit(b.Engine.Config.Limits.MessageBytes)
	return wsconn.New(socket)
}

// converse runs talk while listen reads, and ends the conversation in good
// order: closing with input unread would reset the connection and lose what the client has not read.
func (b Bridge) converse(conn *wsconn.Conn, listen, talk func(context.Context) error) {
	defer conn.Close()
	defer context.AfterFunc(b.Lifetime, func() { time.AfterFunc(farewellTime, func() { conn.Close() }) })()
	ctx, cancel := context.WithCancelCause(b.Lifetime)
	defer context.AfterFunc(conn.Broken, func() { cancel(errClientGone) })()
	gone := make(chan struct{})
	go func() {
		defer close(gone)
		cancel(listen(ctx))
		discard(conn)
		conn.Close()
	}()
	err := talk(ctx)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	cancel(nil)
	defer time.AfterFunc(lingerTime, func() { conn.Close() }).Stop()
	if err != nil {
		_ = conn.SendJSON(failure{api.MessageError, api.Error{Message: err.Error(), Code: errdefs.ClassOf(err)}})
	}
	conn.SendClose()
	<-gone
}

type failure struct {
	Type string `json:"type"`
	api.Error
}

// discard reads until the client has hung up.
func discard(conn *wsconn.Conn) {
	for err := error(nil); err == nil; {
		_, _, err = conn.NextReader()
	}
}

var errClientGone = errors.New("the client has hung up")

// Tunnel carries one connection to a guest, and closes it.
func (b Bridge) Tunnel(w http.ResponseWriter, r *http.Request, tunnel *guest.Tunnel) {
	defer tunnel.Close()
	if conn := b.upgrade(w, r); conn != nil {
		_ = relay.Join(tunnel.Context(), &wsconn.Pipe{Conn: conn}, tunnel)
	}
}
