package e2e

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// guestServers echo on 7000, and on 8000 answer HTTP with the request itself, or a websocket with a greeting.
const guestServers = `
import _socket, _thread
def echo(conn):
    while data := conn.recv(65536):
        conn.sendall(data)
    conn.sendall(b'bye')
def web(conn):
    request = b''
    while b'\r\n\r\n' not in request:
        request += conn.recv(65536)
    if b'Sec-Websocket-Key: ' in request:
        import _sha1, binascii
        key = request.split(b'Sec-Websocket-Key: ')[1].split()[0] + b'258EAFA5-E914-47DA-95CA-C5AB0DC85B11'
        accept = binascii.b2a_base64(_sha1.sha1(key).digest()).strip()
        conn.sendall(b'HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %s\r\n\r\n\x81\x05hello' % accept)
        conn.recv(100)
    else:
        conn.sendall(b'HTTP/1.1 200 OK\r\nSet-Cookie: a=b; Domain=localhost\r\nContent-Length: %d\r\n\r\n%s' % (len(request), request))
def handle(serve, conn):
    try:
        serve(conn)
    except OSError:
        pass
    conn.close()
def accept(listener, serve):
    while True:
        _thread.start_new_thread(handle, (serve, _socket.socket(fileno=listener._accept()[0])))
for port, serve in (7000, echo), (8000, web):
    listener = _socket.socket()
    listener.bind(('127.0.0.1', port))
    listener.listen(50)
    _thread.start_new_thread(accept, (listener, serve))
`

func dialTCP(t testing.TB, address string) *net.TCPConn {
	conn, err := net.Dial("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
	return conn.(*net.TCPConn)
}

// requireEcho also shows that one direction outlasts the other.
func requireEcho(t testing.TB, conn *net.TCPConn, size int, meanwhile func()) {
	t.Helper()
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	go func() {
		_, _ = conn.Write(data)
		_ = conn.CloseWrite()
	}()
	echoed := bufio.NewReader(conn)
	_, err := echoed.Peek(1)
	require.NoError(t, err)
	meanwhile()
	all, err := io.ReadAll(echoed)
	require.NoError(t, err)
	require.True(t, bytes.Equal(append(data, "bye"...), all), "%d bytes came back", len(all))
}

func TestPorts(t *testing.T) {
	testenv.SlowInLab(t)
	d := newDaemon(t)
	b := d.one(t)
	b.eval(t, guestServers)
	port, err := d.Publish(within(t), b.ID, api.PortRequest{Port: 7000})
	require.NoError(t, err)
	require.True(t, strings.HasPrefix(port.HostAddr, "127.0.0.1:"))
	again, err := d.Publish(within(t), b.ID, api.PortRequest{Port: 7000})
	require.NoError(t, err)
	require.Equal(t, port, again)

	var child box
	requireEcho(t, dialTCP(t, port.HostAddr), 12<<20, func() { child = b.fork(t, 1)[0] })
	ports, err := d.Ports(within(t), child.ID)
	require.NoError(t, err)
	require.Empty(t, ports)

	b.do(t, d.Pause)
	d.signal(t, syscall.SIGKILL)
	require.NoError(t, d.serve())
	requireEcho(t, dialTCP(t, port.HostAddr), 10, func() {})

	forward := d.command("forward", "--json", child.ID, "0:7000")
	printed, err := forward.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, forward.Start())
	defer func() { _, _ = forward.Process.Kill(), forward.Wait() }()
	var forwarded []struct{ Address string }
	require.NoError(t, json.NewDecoder(printed).Decode(&forwarded))
	requireEcho(t, dialTCP(t, forwarded[0].Address), 1<<20, func() {})

	_, err = d.Dial(within(t), b.ID, 7001)
	require.ErrorContains(t, err, "port 7001")
	for request, want := range map[api.PortRequest]errdefs.Class{
		{Port: 0}: errdefs.Invalid, {Port: 65536}: errdefs.Invalid, {Port: 1, HostAddr: "somewhere"}: errdefs.Invalid,
		{Port: 1, HostAddr: port.HostAddr}: errdefs.Conflict, {Port: 7000, HostAddr: "127.0.0.1:9"}: errdefs.Conflict,
	} {
		_, err := d.Publish(within(t), b.ID, request)
		require.ErrorIs(t, err, want, request)
	}
	if b.Isolation == "emulated" {
		_, err := d.Publish(within(t), b.ID, api.PortRequest{Port: 1, HostAddr: "0.0.0.0:0"})
		require.ErrorContains(t, err, "require_kvm")
	}

	open := dialTCP(t, port.HostAddr)
	require.NoError(t, d.Unpublish(within(t), b.ID, 7000))
	_, err = open.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ECONNRESET)
	port, err = d.Publish(within(t), b.ID, api.PortRequest{Port: 7000, HostAddr: port.HostAddr})
	require.NoError(t, err)
	b.kill(t)
	_, err = net.Dial("tcp", port.HostAddr)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
}

func TestTheProxy(t *testing.T) {
	testenv.SlowInLab(t)
	b := shared.one(t)
	b.eval(t, guestServers)
	get := func(host, path string, header http.Header) (int, http.Header, string) {
		request, err := http.NewRequestWithContext(within(t), http.MethodGet, shared.URL()+path, nil)
		require.NoError(t, err)
		request.Host, request.Header = host, header
		response, err := http.DefaultClient.Do(request)
		require.NoError(t, err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		return response.StatusCode, response.Header, string(body)
	}

	prefix := "/v1/sandboxes/" + b.ID + "/ports/8000/proxy"
	status, header, seen := get("", prefix+"/a%2Fb/c?x=1", shared.bearer())
	require.Equal(t, http.StatusOK, status)
	require.Contains(t, seen, "GET /a%2Fb/c?x=1 HTTP/1.1\r\nHost: localhost:8000")
	require.NotContains(t, seen, shared.token())
	require.Empty(t, header.Get("Set-Cookie"))
	require.Regexp(t, "^sandbox ", header.Get("Content-Security-Policy"))
	require.NotContains(t, header.Get("Content-Security-Policy"), "same-origin")
	status, _, _ = get("", prefix+"/", nil)
	require.Equal(t, http.StatusUnauthorized, status)
	conn, _ := shared.handshake(t, prefix+"/socket", shared.bearer())
	kind, greeting, err := conn.ReadMessage()
	require.NoError(t, err)
	require.Equal(t, [2]any{websocket.TextMessage, "hello"}, [2]any{kind, string(greeting)})

	sites := map[int]*url.URL{}
	for _, number := range []int{7000, 8000} {
		port, err := shared.Publish(within(t), b.ID, api.PortRequest{Port: number})
		require.NoError(t, err)
		sites[number], err = url.Parse(port.URL)
		require.NoError(t, err)
	}
	site := sites[8000]
	require.Equal(t, "8000-"+b.ID+".localhost", site.Hostname())
	status, header, seen = get(site.Host, "/v1/sandboxes?q=1&"+site.RawQuery, nil)
	require.Equal(t, http.StatusOK, status)
	require.Contains(t, seen, "GET /v1/sandboxes?q=1 ", "a site leads to the guest alone, which does not see the key")
	require.Equal(t, "a=b", header.Values("Set-Cookie")[0])
	cookie, _, _ := strings.Cut(header.Values("Set-Cookie")[1], ";")
	_, _, seen = get(site.Host, "/", http.Header{"Cookie": {cookie + "; a=b"}})
	require.Contains(t, seen, "Cookie: a=b\r\n")
	status, _, _ = get(site.Host, "/", http.Header{"Cookie": {cookie}, "Origin": {"http://" + sites[7000].Host}})
	require.Equal(t, http.StatusForbidden, status)
	for _, query := range []string{"", sites[7000].RawQuery} {
		status, _, _ = get(site.Host, "/?"+query, shared.bearer())
		require.Equal(t, http.StatusUnauthorized, status)
	}
}
