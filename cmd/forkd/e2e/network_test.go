package e2e

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestNetwork(t *testing.T) {
	onEachNetwork(t, func(t *testing.T, w *internet, d *daemon) {
		serveOn(t, w.listen(t, w.server(t, "web.test")+":80"), func(w http.ResponseWriter, r *http.Request) { w.Write([]byte("hi " + r.RemoteAddr)) })
		b := d.one(t)
		require.Contains(t, b.sh(t, "curl -sS -m 20 http://web.test"), "hi "+hostAddress)
	})
}
