package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// scene is what the cases of TestNetwork share.
type scene struct {
	box
	world *internet
	echo  *echoServer
	// The addresses of one.test and two.test, which echo on the ports 7 and 8.
	one, two string
	web      string
}

// privateAddress is that of inside.test, which echoes on port 7, as the host does.
const privateAddress = "192.168.77.7"

func TestNetwork(t *testing.T) {
	testenv.RequireVMs(t)
	onEachNetwork(t, func(t *testing.T, w *internet, d *daemon) {
		s := scene{world: w, one: w.server(t, "one.test", "deep.below.one.test"), two: w.server(t, "two.test")}
		s.web = w.website(t)
		w.serverAt(t, privateAddress, "inside.test")
		s.echo = newEchoServer(t, w.outside, s.one+":7", s.one+":8", s.two+":7", s.two+":8", privateAddress+":7")
		s.box = d.prober(t)
		for i, c := range []struct {
			name string
			run  func(*testing.T)
		}{
			{"TCP, UDP and ICMP", s.protocols},
			{"denials", s.denials},
			{"many connections", s.manyConnections},
			{"the host", s.host},
			{"DNS", s.dns},
			{"a new policy ends what it denies", s.change},
			{"a policy that cannot be honoured is refused", s.refusals},
			{"a fork", s.forking},
			{"children at once", s.children},
			{"a rate", s.rate},
			{"forged senders and IPv6", s.forgeries},
		} {
			t.Run(c.name, func(t *testing.T) {
				if i > 1 {
					testenv.SlowInLab(t)
				}
				s.setPolicy(t, api.Network{})
				c.run(t)
			})
		}
	})
}

func (s scene) protocols(t *testing.T) {
	require.Equal(t, hostAddress+"/page", s.probe(t, `fetch, "web.test", "/page"`))
	for _, probe := range []string{`udp, "one.test"`, `udp, "one.test", 7, 9000`, `ping, "one.test"`, `ping, "10.42.0.1"`} {
		assert.Equal(t, "ok", s.probe(t, "%s", probe), probe)
	}
	assert.Equal(t, "unresolved", s.probe(t, `tcp, "absent.test"`))
	require.Equal(t, "True", s.eval(t, `
sent, conn = os.urandom(4096) * 256, connect("one.test")
threading.Thread(target=lambda: (conn.sendall(sent), conn.shutdown(socket.SHUT_WR))).start()
conn.makefile("rb").read() == sent`), "both ways at once, and the reply outlasts the request")
}

// Under user, each flow takes one of a guest's places until it has ended, whichever side ends it.
func (s scene) manyConnections(t *testing.T) {
	testenv.Slow(t)
	for range 11 { // in the lab, all at once would be taken for a hang
		s.eval(t, fmt.Sprintf(`
for _ in range(100):
    tcp(%q)
    fetch(%q)`, s.one, s.web))
		s.echo.seen()
	}
}

func (s scene) denials(t *testing.T) {
	const refused, lookup = "ECONNREFUSED", "unresolved"
	open := api.Network{}
	byAddress := func(probe, address string) string { return fmt.Sprintf("%s, %q", probe, address) }
	cases := []struct {
		probe           string
		allowed, denied api.Network
		failure, logged string
	}{
		{`tcp, "one.test"`, open, denying(s.one + "/32"), refused, "tcp|" + s.one + ":7|one.test|denied by " + s.one},
		{`udp, "two.test"`, allowing("two.test"), allowing("two.test:8"), refused, "udp|" + s.two + ":7|two.test|not in allow"},
		{`tcp, "inside.test"`, allowing("inside.test", "192.168.77.0/24"), allowing("inside.test", "0.0.0.0/0"), refused, "tcp|" + privateAddress + ":7|inside.test|private address"},
		{`tcp, "two.test"`, allowing("two.test:7"), allowing("one.test"), lookup, "dns||two.test|not in allow"},
		// The lab leaves the rest to `make test-all`.
		{`tcp, "two.test", 8`, denying("two.test:7"), denying("two.test:8"), refused, "tcp|" + s.two + ":8|two.test|denied by two.test:8"},
		{`tcp, "deep.below.one.test"`, allowing("*.one.test"), denying("*.one.test"), lookup, "dns||deep.below.one.test|denied by *.one.test"},
		{`tcp, "two.test"`, allowing("*.test"), api.Network{Allow: []string{"*.test"}, Deny: []string{"two.test"}}, lookup, "dns||two.test|denied by two.test"},
		{byAddress("tcp", s.two), allowing("198.51.100.0/24:7"), allowing(), refused, "tcp|" + s.two + ":7|two.test|not in allow"},
		{byAddress("udp", privateAddress), allowing(privateAddress), open, refused, "udp|" + privateAddress + ":7|inside.test|private address"},
	}
	if testenv.InLab() && !testenv.All() {
		cases = cases[:4]
	}
	for _, c := range cases {
		s.setPolicy(t, c.allowed)
		require.Equal(t, "ok", s.probe(t, "%s", c.probe), "%s under %+v", c.probe, c.allowed)
		require.NotEmpty(t, s.echo.seen())
		s.setPolicy(t, c.denied)
		assert.Equal(t, c.failure, s.probe(t, "%s", c.probe), "%s under %+v", c.probe, c.denied)
		assert.Equal(t, c.logged, s.lastDenial(t))
		assert.Empty(t, s.echo.seen())
	}

	s.setPolicy(t, allowing("two.test"))
	require.Equal(t, "ok", s.probe(t, `ping, "two.test"`))
	s.setPolicy(t, allowing("two.test:7"))
	require.NotEqual(t, "ok", s.probe(t, `ping, "two.test", 0.3`))
	eventually(t, "the ping is logged", func() bool { return s.lastDenial(t) == "icmp|"+s.two+"|two.test|not in allow" })

	// The guest has never looked this name up.
	unasked := s.world.server(t, "unasked.test")
	echo := newEchoServer(t, s.world.outside, unasked+":7")
	s.setPolicy(t, open)
	require.Equal(t, "ok", s.probe(t, "tcp, %q", unasked))
	echo.seen()
	s.setPolicy(t, denying("unasked.test"))
	require.Equal(t, refused, s.probe(t, "tcp, %q", unasked))
	require.Empty(t, echo.seen())
}

func (s scene) host(t *testing.T) {
	echo := newEchoServer(t, s.world.host, "0.0.0.0:7")
	s.setPolicy(t, allowing(hostAddress+":7"))
	require.Equal(t, "ok", s.probe(t, "tcp, %q", hostAddress))
	echo.seen()
	s.world.record(t, "host.test. A "+hostAddress)
	for _, policy := range []api.Network{{}, allowing("host.test", "203.0.113.0/24")} {
		s.setPolicy(t, policy)
		require.Equal(t, "ECONNREFUSED", s.probe(t, `tcp, "host.test"`))
		require.Equal(t, "tcp|"+hostAddress+":7|host.test|the host's own address", s.lastDenial(t))
	}
	s.setPolicy(t, allowing("10.0.0.0/8"))
	require.Equal(t, "ECONNREFUSED", s.probe(t, `tcp, "10.42.0.1"`), "the gateway is not the host")
	require.Empty(t, echo.seen())
}

func (s scene) dns(t *testing.T) {
	const answered, empty, unknown, txt, aaaa = "code 0, 1 answers", "code 0, 0 answers", "code 3, 0 answers", 16, 28
	s.world.record(t, `one.test. TXT "hello"`)
	s.world.record(t, "one.test. AAAA 2001:db8::7")
	s.world.record(t, "alias.test. CNAME two.test.")
	elsewhere := fmt.Sprintf(`query, "two.test", 1, %q`, resolverAddress)
	require.Equal(t, answered, s.probe(t, `query, "one.test", %d`, txt))
	require.Equal(t, answered, s.probe(t, `query, "two.test", 1, "10.42.0.1", True`))
	require.Equal(t, answered, s.probe(t, "%s", elsewhere))
	require.Equal(t, empty, s.probe(t, `query, "one.test", %d`, aaaa))

	s.setPolicy(t, allowing("one.test", "alias.test", resolverAddress))
	require.Equal(t, "ok", s.probe(t, `tcp, "alias.test"`))
	s.world.queries()
	require.Equal(t, empty, s.probe(t, `query, "one.test", %d`, txt))
	require.Equal(t, unknown, s.probe(t, `query, "data.one.test"`))
	require.Equal(t, unknown, s.probe(t, `query, "two.test", 1, "10.42.0.1", True`))
	require.Equal(t, "ECONNREFUSED", s.probe(t, "%s", elsewhere))
	require.Equal(t, "udp|"+resolverAddress+":53||another resolver", s.lastDenial(t))
	require.Subset(t, []string{"A one.test", "A alias.test"}, s.world.queries())

	s.setPolicy(t, denying("two.test"))
	require.Equal(t, "unresolved", s.probe(t, `tcp, "alias.test"`))
	s.setPolicy(t, allowing(resolverAddress+":53"))
	require.Equal(t, answered, s.probe(t, "%s", elsewhere))
}

func (s scene) change(t *testing.T) {
	s.eval(t, `
kept, ended, datagrams = connect("one.test"), connect("two.test"), connect("two.test", 7, socket.SOCK_DGRAM)
for conn in kept, ended, datagrams: echoes(conn)`)
	s.setPolicy(t, allowing("one.test"))
	s.echo.seen()
	require.Equal(t, "ECONNRESET", s.probe(t, "ended.recv, 1"), "though it only waits")
	require.Equal(t, "ECONNREFUSED", s.probe(t, "echoes, datagrams"))
	require.Empty(t, s.echo.seen())
	require.Equal(t, "ok", s.probe(t, "echoes, kept"))
}

func (s scene) refusals(t *testing.T) {
	s.setPolicy(t, allowing("one.test"))
	for _, entry := range []string{"2001:db8::/32", "127.0.0.1:8889"} {
		_, err := s.daemon.Update(within(t), s.ID, api.SandboxPatch{Network: new(allowing("two.test", entry))})
		require.ErrorIs(t, err, errdefs.Unsupported)
		require.ErrorContains(t, err, entry)
	}
	require.Equal(t, "('ok', 'unresolved')", s.eval(t, `attempt(tcp, "one.test"), attempt(tcp, "two.test")`))
}

func (s scene) forking(t *testing.T) {
	s.setPolicy(t, allowing("one.test"))
	s.eval(t, `inherited = connect("one.test"); echoes(inherited)`)
	child := s.fork(t, 1)[0]
	defer child.kill(t)
	s.echo.seen()
	require.Equal(t, "ECONNRESET", child.probe(t, "echoes, inherited"))
	require.Equal(t, "ECONNREFUSED", child.probe(t, "tcp, %q", s.two))
	require.Empty(t, s.echo.seen())
	require.Equal(t, "ok", child.probe(t, "tcp, %q", s.one), "an address that it remembers")
	require.Equal(t, "ok", s.probe(t, "echoes, inherited"))
}

func (s scene) rate(t *testing.T) {
	testenv.RequireHypervisor(t, "firecracker")
	children, err := s.daemon.Fork(within(t), s.ID, api.ChildOptions{NetworkMiBPerSec: new(1.0 / 8)})
	child := s.daemon.own(t, children, err)[0]
	// Eight seconds' worth, of which one may go in a burst. No slow host can miss the bound.
	began := time.Now()
	require.Equal(t, "1048576", child.eval(t, `
conn = connect("one.test"); conn.settimeout(None)
threading.Thread(target=lambda: (conn.sendall(bytes(1 << 20)), conn.shutdown(socket.SHUT_WR))).start()
len(conn.makefile("rb").read())`))
	require.GreaterOrEqual(t, time.Since(began), 6*time.Second)
	s.echo.seen()
}

// children all listen on one port of their own cards, and fetch, at the same time.
func (s scene) children(t *testing.T) {
	n := rounds(20)
	const serve = `
listener = socket.create_server(("", 8000))
def serve():
    while True:
        with listener.accept()[0] as conn:
            conn.recv(4096)
            conn.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + socket.gethostname().encode())
threading.Thread(target=serve, daemon=True).start()
fetch("web.test", "/" + socket.gethostname())`
	var all errgroup.Group
	children, ctx := s.fork(t, n), within(t)
	for _, child := range children {
		defer child.kill(t)
		all.Go(func() error {
			result, err := s.daemon.Eval(ctx, child.ID, api.EvalRequest{Code: serve, TimeoutSecs: new(patience.Seconds())})
			assert.Equal(t, "'"+hostAddress+"/"+child.ID+"'", text(result.Result), text(result.Traceback))
			return err
		})
	}
	require.NoError(t, all.Wait())
	for _, child := range children {
		port, err := s.daemon.Publish(ctx, child.ID, api.PortRequest{Port: 8000})
		require.NoError(t, err)
		var conn net.Conn
		s.world.onHost(t, func() (err error) { conn, err = net.Dial("tcp", port.HostAddr); return err })
		defer conn.Close()
		fmt.Fprint(conn, http.MethodGet, " / HTTP/1.0\r\n\r\n")
		reply, err := io.ReadAll(conn)
		require.NoError(t, err)
		require.Equal(t, "HTTP/1.0 200 OK\r\n\r\n"+child.ID, string(reply))
	}

	// Under netns the host has an address for each guest. Not even a policy that opens them leads to a guest's port.
	addresses := s.world.slotAddresses(t)
	require.Equal(t, fsutil.Exists(s.daemon.dir+"/run/network.netns"), len(addresses) > n)
	for _, address := range addresses {
		s.setPolicy(t, allowing(address))
		require.Equal(t, "ECONNREFUSED", s.probe(t, "connect, %q, 8000", address))
	}
}

// forgeries has the guest's root write its own frames, which is all that a changed kernel could do.
func (s scene) forgeries(t *testing.T) {
	const server6, host6 = "2001:db8::7", "2001:db8::1"
	for namespace, address := range map[*os.File]string{s.world.host: host6, s.world.outside: server6} {
		inNamespace(t, namespace, func() error {
			world, err := netlink.LinkByName("world")
			if err != nil {
				return err
			}
			return netlink.AddrAdd(world, &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(address), Mask: net.CIDRMask(64, 128)}, Flags: unix.IFA_F_NODAD})
		})
	}
	go s.echo.echoDatagrams(s.world.listenUDP(t, "["+server6+"]:7"))
	s.world.onHost(t, func() error {
		conn, err := net.Dial("udp6", "["+server6+"]:7")
		if err != nil {
			return err
		}
		defer conn.Close()
		if _, err := fmt.Fprint(conn, "from the host"); err != nil {
			return err
		}
		return os.WriteFile("/proc/sys/net/ipv6/conf/all/forwarding", []byte("1"), 0)
	})
	s.echo.await(t, "from the host")

	s.eval(t, fmt.Sprintf(`
def checksum(data):
    return struct.pack("!H", 0xffff - sum(struct.unpack(f"!{len(data) // 2}H", data)) %% 0xffff)

def send(kind, packet):
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as card:
        card.sendto(packet, ("eth0", kind, 0, 0, bytes([6, 0, 0, 0, 0, 1])))

def send4(source, text):
    head, ends = struct.pack("!BBHIBB", 0x45, 0, 28 + len(text), 0, 64, 17), socket.inet_aton(source) + socket.inet_aton(%q)
    send(0x800, head + checksum(head + ends) + ends + struct.pack("!4H", 5000, 7, 8 + len(text), 0) + text)

ends = b"".join(socket.inet_pton(socket.AF_INET6, address) for address in ("2001:db8:1::2", %q))
head = struct.pack("!3H", 5000, 7, 12)
send(0x86dd, struct.pack("!IHBB", 6 << 28, 12, 17, 64) + ends + head + checksum(ends + struct.pack("!2H", 12, 17) + head + b"IPv6") + b"IPv6")
for source in "10.42.0.3", %q, %q:
    send4(source, b"forged")
send4("10.42.0.2", b"honest")`, s.one, server6, s.two, hostAddress))
	var seen []string
	eventually(t, "the last frame has arrived", func() bool {
		seen = append(seen, s.echo.seen()...)
		return len(seen) > 0
	})
	require.Equal(t, []string{"honest"}, seen)
}
