package integration

import (
	"net/http"
	"testing"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/cmd/forkd/internal/streamtest"
)

type (
	socket  = streamtest.Socket
	message = streamtest.Message
)

func dial(t testing.TB, d *daemon, b box) *websocket.Conn {
	t.Helper()
	conn, reply := d.Websocket("/v1/sandboxes/" + b.ID + "/stream")
	require.Equal(t, http.StatusSwitchingProtocols, reply.Status)
	return conn
}

func open(t testing.TB, d *daemon, b box, first message) *socket {
	t.Helper()
	return streamtest.Open(t, dial(t, d, b), first)
}

func stream(t testing.TB, d *daemon, b box, script string, options message) *socket {
	t.Helper()
	return streamtest.Start(t, dial(t, d, b), api.Shell(script), options)
}
