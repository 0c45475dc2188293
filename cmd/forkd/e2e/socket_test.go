package e2e

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/cmd/forkd/internal/streamtest"
)

type (
	socket  = streamtest.Socket
	message = streamtest.Message
)

func (d *daemon) handshake(t testing.TB, path string, header http.Header) (*websocket.Conn, int) {
	conn, response, _ := websocket.DefaultDialer.Dial("ws"+strings.TrimPrefix(d.URL(), "http")+path, header)
	require.NotNil(t, response)
	defer response.Body.Close()
	if conn != nil {
		t.Cleanup(func() { conn.Close() })
		require.NoError(t, conn.SetReadDeadline(time.Now().Add(2*patience)))
	}
	return conn, response.StatusCode
}

func (d *daemon) bearer() http.Header { return http.Header{"Authorization": {"Bearer " + d.token()}} }

func (b box) dial(t testing.TB) *websocket.Conn {
	t.Helper()
	conn, status := b.daemon.handshake(t, "/v1/sandboxes/"+b.ID+"/stream", b.daemon.bearer())
	require.Equal(t, http.StatusSwitchingProtocols, status)
	return conn
}

func (b box) open(t testing.TB, first message) *socket {
	t.Helper()
	return streamtest.Open(t, b.dial(t), first)
}

func (b box) stream(t testing.TB, script string, options message) *socket {
	t.Helper()
	return streamtest.Start(t, b.dial(t), shell(script), options)
}
