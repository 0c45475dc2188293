package e2e

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/forkd/forkd/core/base/host"
)

// These look public to a policy, and are set aside for documentation.
const (
	hostAddress     = "203.0.113.1"
	resolverAddress = "203.0.113.53"
)

// internet is a test's whole world: two network namespaces, joined by a veth and
// with no way out. The host has a route to each server that the test adds, and no other.
type internet struct {
	// host holds the daemons, and outside the servers and the resolver.
	host, outside *os.File

	mu      sync.Mutex
	records map[string][]dns.RR
	asked   []string
	added   int
}

// onEachNetwork gives each backend an internet and a daemon in it.
func onEachNetwork(t *testing.T, run func(*testing.T, *internet, *daemon)) {
	for _, backend := range []string{"netns", "user"} {
		t.Run(backend, func(t *testing.T) {
			world := newInternet(t)
			run(t, world, world.daemon(t, "FORKD_NETWORK="+backend))
		})
	}
}

func newInternet(t testing.TB) *internet {
	if os.Geteuid() != 0 {
		t.Skip("SKIPPING A TEST OF THE NETWORK: only root can build its namespaces")
	}
	w := &internet{host: newNamespace(t), outside: newNamespace(t), records: map[string][]dns.RR{}}
	w.onHost(t, func() error {
		veth := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: "world", PeerNamespace: netlink.NsFd(w.outside.Fd()), PeerTxQLen: -1}
		veth.Name = "world"
		// As on a host with systemd, plain users may ping.
		return errors.Join(netlink.LinkAdd(veth), addAddress(hostAddress), os.WriteFile("/proc/sys/net/ipv4/ping_group_range", []byte("0 65534"), 0))
	})
	w.serverAt(t, resolverAddress)
	w.onOutside(t, func() error { return addRoute(hostAddress) })
	for _, server := range []*dns.Server{{PacketConn: w.listenUDP(t, resolverAddress+":53")}, {Listener: w.listen(t, resolverAddress+":53")}} {
		server.Handler = dns.HandlerFunc(w.answer)
		go func() { _ = server.ActivateAndServe() }()
	}
	return w
}

func newNamespace(t testing.TB) *os.File {
	namespace, err := host.NewNetworkNamespace()
	require.NoError(t, err)
	t.Cleanup(func() { namespace.Close() })
	require.NoError(t, host.InNetworkNamespace(namespace, func() error {
		return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
	}))
	return namespace
}

func addAddress(address string) error {
	world, err := netlink.LinkByName("world")
	if err != nil {
		return err
	}
	return errors.Join(netlink.AddrAdd(world, &netlink.Addr{IPNet: netlink.NewIPNet(net.ParseIP(address))}), netlink.LinkSetUp(world))
}

func addRoute(address string) error {
	world, err := netlink.LinkByName("world")
	if err != nil {
		return err
	}
	return netlink.RouteAdd(&netlink.Route{LinkIndex: world.Attrs().Index, Dst: netlink.NewIPNet(net.ParseIP(address)), Scope: netlink.SCOPE_LINK})
}

// onHost runs work, and the processes that it starts, in the daemons' namespace. It must not stop the test.
func (w *internet) onHost(t testing.TB, work func() error) {
	t.Helper()
	inNamespace(t, w.host, work)
}

func (w *internet) onOutside(t testing.TB, work func() error) {
	t.Helper()
	inNamespace(t, w.outside, work)
}

func inNamespace(t testing.TB, namespace *os.File, work func() error) {
	t.Helper()
	require.NoError(t, host.InNetworkNamespace(namespace, work))
}

// server adds a machine with a public address of its own and these names, and returns the address.
func (w *internet) server(t testing.TB, names ...string) string {
	w.added++
	return w.serverAt(t, fmt.Sprint("198.51.100.", w.added), names...)
}

func (w *internet) serverAt(t testing.TB, address string, names ...string) string {
	w.onOutside(t, func() error { return addAddress(address) })
	w.onHost(t, func() error { return addRoute(address) })
	for _, name := range names {
		w.record(t, name+". A "+address)
	}
	return address
}

// record gives the resolver a line of a zone file.
func (w *internet) record(t testing.TB, line string) {
	record, err := dns.NewRR(line)
	require.NoError(t, err)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.records[record.Header().Name] = append(w.records[record.Header().Name], record)
}

func (w *internet) answer(client dns.ResponseWriter, query *dns.Msg) {
	w.mu.Lock()
	defer w.mu.Unlock()
	question, reply := query.Question[0], new(dns.Msg).SetReply(query)
	w.asked = append(w.asked, dns.TypeToString[question.Qtype]+" "+strings.TrimSuffix(question.Name, "."))
	records := w.records[strings.ToLower(question.Name)]
	if len(records) == 0 {
		reply.Rcode = dns.RcodeNameError
	} else if alias, ok := records[0].(*dns.CNAME); ok {
		reply.Answer, records = []dns.RR{alias}, w.records[alias.Target]
	}
	for _, record := range records {
		if record.Header().Rrtype == question.Qtype {
			reply.Answer = append(reply.Answer, record)
		}
	}
	_ = client.WriteMsg(reply)
}

// queries returns what the resolver was asked since the last call, each as "TYPE name".
func (w *internet) queries() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	asked := w.asked
	w.asked = nil
	return asked
}

// listen opens a TCP port outside, until the test ends.
func (w *internet) listen(t testing.TB, address string) net.Listener {
	return listenIn(t, w.outside, address)
}

func listenIn(t testing.TB, namespace *os.File, address string) (listener net.Listener) {
	inNamespace(t, namespace, func() (err error) {
		listener, err = net.Listen("tcp4", address)
		return err
	})
	t.Cleanup(func() { listener.Close() })
	return listener
}

func (w *internet) listenUDP(t testing.TB, address string) net.PacketConn {
	return listenUDPIn(t, w.outside, address)
}

func listenUDPIn(t testing.TB, namespace *os.File, address string) (socket net.PacketConn) {
	inNamespace(t, namespace, func() (err error) {
		family := map[bool]string{false: "udp4", true: "udp6"}[strings.HasPrefix(address, "[")]
		socket, err = net.ListenPacket(family, address)
		return err
	})
	t.Cleanup(func() { socket.Close() })
	return socket
}

// serveOn serves HTTP until the test ends. For HTTPS, wrap the listener with tls.NewListener.
func serveOn(t testing.TB, listener net.Listener, handler http.HandlerFunc) {
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Close() })
}

// directory is newDir for a daemon on the host. Clients reach it as they do any other, through a tunnel on the same port.
func (w *internet) directory(t testing.TB, env ...string) *daemon {
	entrance, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { entrance.Close() })
	address := entrance.Addr().String()
	go acceptAll(entrance, func(client net.Conn) {
		var server net.Conn
		if host.InNetworkNamespace(w.host, func() (err error) { server, err = net.Dial("tcp", address); return err }) != nil {
			return
		}
		go func() {
			_, _ = io.Copy(server, client)
			server.Close()
		}()
		_, _ = io.Copy(client, server)
	})
	return newDir(t, slices.Concat([]string{"FORKD_LISTEN=" + address, "FORKD_DNS=" + resolverAddress}, env)...)
}

// daemon starts one on the host. To start it again, use w.onHost(t, d.serve).
func (w *internet) daemon(t testing.TB, env ...string) *daemon {
	d := w.directory(t, env...)
	w.onHost(t, d.serve)
	return d
}

// acceptAll closes each connection when serve has returned.
func acceptAll(listener net.Listener, serve func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			serve(conn)
		}()
	}
}
