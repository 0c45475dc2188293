package integration

import (
	"net/http"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
)

func TestScreens(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemon) {
		b, size := d.Start(), api.Window{Cols: 20, Rows: 3}
		view := func(script string) (conn *websocket.Conn, first api.StreamReply) {
			conn = dial(t, d, b)
			require.NoError(t, conn.WriteJSON(message{"type": "start", "args": api.Shell(script), "pty": size, "screen": size}))
			require.NoError(t, conn.ReadJSON(&first))
			return conn, first
		}

		// The last frame comes before the exit, though none was acknowledged.
		conn, _ := view("sleep 1; echo drawn")
		var last *api.Screen
		for reply := (api.StreamReply{}); reply.Type != api.MessageExit; {
			reply = api.StreamReply{}
			if require.NoError(t, conn.ReadJSON(&reply)); reply.Screen != nil {
				last = reply.Screen
			}
		}
		assert.Equal(t, "drawn", last.Lines[0][0].Text)
		conn.Close()
		daemontest.Advance(time.Second)

		for range 16 {
			conn, first := view("sleep 9000")
			require.Equal(t, api.MessageAttached, first.Type)
			defer conn.Close()
		}
		conn, refusal := view("true")
		defer conn.Close()
		assert.EqualValues(t, "over_quota", refusal.Code)
	})
}

func TestAnOnlookerNeitherWakesASandboxNorKeepsItAwake(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemon) {
		b := d.Start(api.ChildOptions{IdlePauseSecs: new(10.0)})
		look := func() int { return d.Do("GET", "/v1/sandboxes/"+b.ID+"/processes?wake=false", "").Status }
		daemontest.Advance(9 * time.Second)
		assert.Equal(t, http.StatusOK, look())
		daemontest.Advance(5 * time.Second)
		assert.Equal(t, http.StatusConflict, look())
		assert.EqualValues(t, "paused", b.State())
	})
}
