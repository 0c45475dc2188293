package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
)

// probes run in the warm interpreter, since a new process is slow under emulation.
// Each returns "ok" or the name of its error.
const probes = `
import errno, os, socket, struct, threading, time

def attempt(probe, *args):
    try:
        return probe(*args) or "ok"
    except socket.gaierror:
        return "unresolved"
    except OSError as error:
        return errno.errorcode.get(error.errno, "timeout")

def connect(host, port=7, kind=socket.SOCK_STREAM, protocol=0):
    conn = socket.socket(socket.AF_INET, kind, protocol)
    conn.settimeout(120)
    conn.connect((host.encode(), port))
    return conn

def echoes(conn, data=b"ping"):
    conn.send(data)
    echo = conn.recv(65536)
    while conn.type == socket.SOCK_STREAM and 0 < len(echo) < len(data) and (more := conn.recv(65536)):
        echo += more
    assert echo == data

def tcp(host, port=7):
    with connect(host, port) as conn:
        echoes(conn)

def udp(host, port=7, size=4):
    with connect(host, port, socket.SOCK_DGRAM) as conn:
        echoes(conn, os.urandom(size))

def ping(host, wait=120):
    with connect(host, 0, socket.SOCK_RAW, socket.IPPROTO_ICMP) as conn:
        conn.settimeout(wait)
        conn.send(struct.pack("!BBHHH", 8, 0, 0xffff - 0x800 - 7 - 9, 7, 9))
        assert conn.recv(100)[20:] == struct.pack("!BBHHH", 0, 0, 0xffff - 7 - 9, 7, 9)

def fetch(host, path="/"):
    with connect(host, 80) as conn:
        conn.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        return conn.makefile("rb").read().split(b"\r\n\r\n", 1)[1].decode()

def query(name, kind=1, server="10.42.0.1", stream=False):
    message = struct.pack("!6H", 1, 256, 1, 0, 0, 0) + b"".join(bytes([len(l)]) + l for l in name.encode().split(b".")) + struct.pack("!BHH", 0, kind, 1)
    with connect(server, 53, socket.SOCK_STREAM if stream else socket.SOCK_DGRAM) as conn:
        conn.send(struct.pack("!H", len(message)) * stream + message)
        reply = conn.recv(4096)[2 * stream:]
    return f"code {reply[3] & 15}, {reply[7]} answers"
`

// prober is a sandbox that has the probes.
func (d *daemon) prober(t testing.TB) box {
	b := d.one(t)
	b.eval(t, probes)
	return b
}

// probe takes a probe's name and its arguments in Python, as in `tcp, "web.test"`.
func (b box) probe(t testing.TB, format string, args ...any) string {
	t.Helper()
	return strings.Trim(b.eval(t, "attempt("+fmt.Sprintf(format, args...)+")"), "'")
}

func allowing(entries ...string) api.Network {
	return api.Network{Allow: append([]string{}, entries...)}
}

func denying(entries ...string) api.Network { return api.Network{Deny: entries} }

func (b box) setPolicy(t testing.TB, policy api.Network) {
	t.Helper()
	_, err := b.daemon.Update(within(t), b.ID, api.SandboxPatch{Network: &policy})
	require.NoError(t, err)
}

// lastDenial returns its protocol, destination, name and reason, with | between them.
func (b box) lastDenial(t testing.TB) string {
	t.Helper()
	denials, err := b.daemon.Denials(within(t), b.ID)
	require.NoError(t, err)
	require.NotEmpty(t, denials)
	last := denials[len(denials)-1]
	return strings.Join([]string{last.Protocol, last.Destination, last.Name, last.Reason}, "|")
}

// echoServer sends back what it gets by TCP and UDP, and takes note of it.
type echoServer struct {
	mu sync.Mutex
	// events has "connection" for each that came, "data" for each read from one, and each datagram's content.
	events []string
}

func newEchoServer(t testing.TB, namespace *os.File, addresses ...string) *echoServer {
	s := &echoServer{}
	for _, address := range addresses {
		go acceptAll(listenIn(t, namespace, address), func(conn net.Conn) {
			s.note("connection")
			_, _ = io.Copy(conn, io.TeeReader(conn, s))
		})
		go s.echoDatagrams(listenUDPIn(t, namespace, address))
	}
	return s
}

func (s *echoServer) echoDatagrams(socket net.PacketConn) {
	for datagram := make([]byte, 1<<16); ; {
		size, sender, err := socket.ReadFrom(datagram)
		if err != nil {
			return
		}
		s.note(string(datagram[:size]))
		_, _ = socket.WriteTo(datagram[:size], sender)
	}
}

func (s *echoServer) Write(data []byte) (int, error) {
	s.note("data")
	return len(data), nil
}

func (s *echoServer) note(event string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events = append(s.events, event)
}

// seen returns the events since the last call.
func (s *echoServer) seen() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	events := s.events
	s.events = nil
	return events
}

func (s *echoServer) await(t testing.TB, event string) {
	t.Helper()
	eventually(t, "the server has seen "+event, func() bool { return slices.Contains(s.seen(), event) })
}

// website adds web.test, which answers with the caller's address and the path.
func (w *internet) website(t testing.TB) string {
	address := w.server(t, "web.test")
	serveOn(t, w.listen(t, address+":80"), func(reply http.ResponseWriter, request *http.Request) {
		caller, _, _ := net.SplitHostPort(request.RemoteAddr)
		fmt.Fprint(reply, caller+request.URL.Path)
	})
	return address
}
