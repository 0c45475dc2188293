package ws

import (
	"net/http"

	"github.com/forkd/forkd/bridge/internal/wsconn"
	"github.com/forkd/forkd/core/base/relay"
	"github.com/forkd/forkd/core/guest"
)

// Tunnel carries one connection to a guest, and closes it.
func (b Bridge) Tunnel(w http.ResponseWriter, r *http.Request, tunnel *guest.Tunnel) {
	defer tunnel.Close()
	if conn := b.upgrade(w, r); conn != nil {
		_ = relay.Join(tunnel.Context(), &wsconn.Pipe{Conn: conn}, tunnel)
	}
}
