package e2e

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
)

const siteProbes = `
import ssl
unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE

def ask(conn, host):
    conn.sendall(f"GET / HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    return conn.recv(4096).split(b"\r\n\r\n")[1].decode()

def plain(host):
    with connect("a.test", 80) as conn:
        return ask(conn, host)

def secure(name, port=443):
    with unverified.wrap_socket(connect("a.test", port), server_hostname=name) as conn:
        return ask(conn, name or "b.test")

def many():
    conns = [socket.socket() for _ in range(40)]
    for i, conn in enumerate(conns):  # each source port is used for two destinations
        conn.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        conn.bind(("", 20000 + i // 2))
        conn.setblocking(False)
        conn.connect_ex((b"a.test", (80, 22)[i % 2]))
    for conn in conns: conn.settimeout(120)
    return " ".join(sorted({ask(conn, "a.test") for conn in conns[::2]} | {conn.recv(9).decode() for conn in conns[1::2]}))

def greeted():
    with connect("a.test", 22) as conn:
        greeting = conn.recv(100)
        echoes(conn, b"SSH-2.0-guest\r\n")
        return greeting.decode()
`

func TestAnAllowedNameDoesNotOpenItsNeighbours(t *testing.T) {
	testenv.NotInLab(t)
	onEachNetwork(t, func(t *testing.T, w *internet, d *daemon) {
		const reset = "ECONNRESET"
		address, served := w.server(t, "a.test", "b.test"), &echoServer{}
		site := func(reply http.ResponseWriter, request *http.Request) {
			served.note(request.Host)
			fmt.Fprint(reply, request.Host)
		}
		serveOn(t, w.listen(t, address+":80"), site)
		for _, port := range []string{":443", ":8443"} {
			// Clients do not guess this curve, so the server asks for a second hello.
			config := &tls.Config{Certificates: []tls.Certificate{selfSigned(t)}, CurvePreferences: []tls.CurveID{tls.CurveP256}}
			serveOn(t, tls.NewListener(w.listen(t, address+port), config), site)
		}
		go served.echoDatagrams(w.listenUDP(t, address+":443"))
		go acceptAll(w.listen(t, address+":22"), func(conn net.Conn) {
			fmt.Fprint(conn, "first")
			_, _ = io.Copy(conn, conn)
		})
		b := d.prober(t)
		b.eval(t, siteProbes+`unread = connect("a.test", 80)`)
		require.Equal(t, "b.test", b.probe(t, `ask, unread, "b.test"`))
		served.seen()

		b.setPolicy(t, allowing("a.test"))
		assert.Equal(t, reset, b.probe(t, `ask, unread, "b.test"`), "a connection from before")
		b.eval(t, `kept = connect("a.test", 80)`)
		for _, probe := range []string{`secure, "a.test"`, `secure, "a.test", 8443`, `plain, "a.test"`, `ask, kept, "a.test"`, `fetch, "a.test"`} {
			assert.Equal(t, "a.test", b.probe(t, "%s", probe), probe)
		}
		assert.Equal(t, "first", b.probe(t, "greeted"))
		assert.Equal(t, "a.test first", b.probe(t, "many"))
		assert.Equal(t, "ECONNREFUSED", b.probe(t, `connect, "a.test", 81`), "where nothing listens")
		served.seen()
		for _, c := range [][3]string{
			{`secure, "b.test"`, reset, "tcp|@:443|b.test|not in allow"},
			{`plain, "b.test"`, reset, "tcp|@:80|b.test|not in allow"},
			{`secure, "b.test", 8443`, reset, "tcp|@:8443|b.test|not in allow"},
			{`ask, kept, "b.test"`, reset, "tcp|@:80|b.test|not in allow"},
			{`secure, None`, reset, "tcp|@:443||the request names no host"},
			{`udp, "a.test", 443`, "ECONNREFUSED", "udp|@:443|a.test|a name does not open QUIC"},
		} {
			require.Equal(t, c[1], b.probe(t, "%s", c[0]), c[0])
			assert.Equal(t, strings.Replace(c[2], "@", address, 1), b.lastDenial(t))
		}
		assert.Empty(t, served.seen())

		b.setPolicy(t, allowing("a.test", "b.test"))
		b.eval(t, `kept, ended = connect("a.test", 80), connect("a.test", 80); ask(kept, "a.test"), ask(ended, "b.test")`)
		b.setPolicy(t, allowing("a.test:80"))
		assert.Equal(t, reset, b.probe(t, "ended.recv, 1"))
		assert.Equal(t, "a.test", b.probe(t, `ask, kept, "a.test"`))

		b.setPolicy(t, api.Network{Allow: []string{"a.test", address}, Deny: []string{"c.test"}})
		assert.Equal(t, "b.test", b.probe(t, `secure, "b.test"`), "an allowed address opens every site")
		assert.Equal(t, reset, b.probe(t, `secure, "c.test"`))
		assert.Equal(t, "tcp|"+address+":443|c.test|denied by c.test", b.lastDenial(t))
	})
}
