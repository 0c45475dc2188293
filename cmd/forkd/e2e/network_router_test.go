package e2e

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/testenv"
)

// office is a second network of the host's, with one machine that sends everything to the host.
type office struct {
	world     *internet
	namespace *os.File
	server    string
	// atServer and atMachine are where each side's datagrams arrive, if the host forwards them.
	atServer, atMachine net.PacketConn
}

const officeGateway, officeMachine = "192.0.2.1", "192.0.2.2"

func newOffice(t testing.TB, w *internet) *office {
	o := &office{world: w, namespace: newNamespace(t), server: w.server(t)}
	configure := func(address string) error {
		link, err := netlink.LinkByName("office")
		if err != nil {
			return err
		}
		return errors.Join(netlink.AddrAdd(link, &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(address), Mask: net.CIDRMask(24, 32)}}), netlink.LinkSetUp(link))
	}
	w.onHost(t, func() error {
		veth := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: "office", PeerNamespace: netlink.NsFd(o.namespace.Fd()), PeerTxQLen: -1}
		veth.Name = "office"
		return errors.Join(netlink.LinkAdd(veth), configure(officeGateway))
	})
	inNamespace(t, o.namespace, func() error {
		return errors.Join(configure(officeMachine), netlink.RouteAdd(&netlink.Route{Gw: net.ParseIP(officeGateway)}))
	})
	w.onOutside(t, func() error { return netlink.RouteAdd(&netlink.Route{Gw: net.ParseIP(hostAddress)}) })
	o.atServer, o.atMachine = w.listenUDP(t, o.server+":9"), listenUDPIn(t, o.namespace, officeMachine+":9")
	return o
}

// routed says in which directions a datagram crosses the host.
func (o *office) routed(t testing.TB) (directions string) {
	for _, way := range []struct {
		name     string
		from, to net.PacketConn
	}{{"out", o.atMachine, o.atServer}, {"in", o.atServer, o.atMachine}} {
		_, err := way.from.WriteTo([]byte("x"), way.to.LocalAddr())
		require.NoError(t, errors.Join(err, way.to.SetReadDeadline(time.Now().Add(200*time.Millisecond))))
		if _, _, err := way.to.ReadFrom(make([]byte, 1)); err == nil {
			directions += way.name + " "
		}
	}
	return strings.TrimSpace(directions)
}

func (w *internet) setSysctl(t testing.TB, name, value string) {
	w.onHost(t, func() error { return os.WriteFile("/proc/sys/net/ipv4/"+name, []byte(value), 0) })
}

// forwardingState has the setting of each interface but the slots'.
func (w *internet) forwardingState(t testing.TB) (state string) {
	w.onHost(t, func() error {
		files, err := filepath.Glob("/proc/sys/net/ipv4/conf/*/forwarding")
		for _, file := range files {
			if value, _ := os.ReadFile(file); !strings.Contains(file, "forkd") {
				state += fmt.Sprintf("%s %s", file, value)
			}
		}
		return err
	})
	return state
}

func TestTheHostDoesNotBecomeARouter(t *testing.T) {
	testenv.NotInLab(t)
	w := newInternet(t)
	w.website(t)
	w.setSysctl(t, "ip_forward", "0") // a new namespace may inherit the machine's
	o := newOffice(t, w)
	settings, state := w.forwardingState(t), w.hostState(t)
	d, other := w.daemon(t, "FORKD_NETWORK=netns"), w.daemon(t, "FORKD_NETWORK=netns")
	b := d.prober(t)
	fetches := func() {
		eventually(t, "the guest reaches the site", func() bool { return b.probe(t, `fetch, "web.test"`) == hostAddress+"/" })
	}
	fetches()
	require.Empty(t, o.routed(t))

	require.NoError(t, other.finish())
	require.NotEqual(t, settings, w.forwardingState(t), "one daemon still needs it")
	w.onHost(t, func() error {
		firewall := &nftables.Conn{}
		firewall.FlushRuleset()
		return firewall.Flush()
	})
	require.Empty(t, o.routed(t), "after a flush of the firewall")
	fetches()

	// As when Docker starts.
	w.setSysctl(t, "ip_forward", "1")
	eventually(t, "the host routes, as it was told to", func() bool { return o.routed(t) == "out in" })
	fetches()
	w.setSysctl(t, "ip_forward", "0")
	fetches()
	require.Empty(t, o.routed(t))

	helper := d.networkHelper(t)
	d.crash(t)
	killAndWait(t, helper)
	require.Empty(t, o.routed(t), "after a crash")
	w.onHost(t, d.serve)
	require.NoError(t, d.finish())
	require.Empty(t, o.routed(t))
	require.Equal(t, settings, w.forwardingState(t))
	w.awaitState(t, state)

	for setting, directions := range map[string]string{"ip_forward": "out in", "conf/office/forwarding": "out"} {
		w.setSysctl(t, setting, "1")
		settings = w.forwardingState(t)
		d := w.daemon(t, "FORKD_NETWORK=netns")
		require.Equal(t, hostAddress+"/", d.prober(t).probe(t, `fetch, "web.test"`))
		require.Equal(t, directions, o.routed(t), "it forwarded before, by %s", setting)
		require.NoError(t, d.finish())
		require.Equal(t, settings, w.forwardingState(t))
		w.setSysctl(t, setting, "0")
	}
}

func TestAFirewallThatRejectsForwarding(t *testing.T) {
	testenv.NotInLab(t)
	w := newInternet(t)
	w.website(t)
	load := func(table string, rules ...[]expr.Any) {
		w.onHost(t, func() error {
			firewall := &nftables.Conn{}
			firewall.FlushRuleset()
			forward := firewall.AddChain(&nftables.Chain{
				Table: firewall.AddTable(&nftables.Table{Name: table, Family: nftables.TableFamilyINet}), Name: "filter_FORWARD",
				Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityRef(10),
			})
			for _, rule := range rules {
				firewall.AddRule(&nftables.Rule{Table: forward.Table, Chain: forward, Exprs: rule})
			}
			return firewall.Flush()
		})
	}
	device := func(key expr.MetaKey, prefix string, verdict expr.VerdictKind) []expr.Any {
		return []expr.Any{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Register: 1, Data: []byte(prefix)}, &expr.Verdict{Kind: verdict}}
	}
	d := w.directory(t, "FORKD_NETWORK=auto")
	doctor := func() (report string) {
		w.onHost(t, func() error { report = d.forkd("doctor").stdout; return nil })
		return report
	}
	reject := []expr.Any{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_ADMIN_PROHIBITED}}

	load("filter", device(expr.MetaKeyIIFNAME, "other", expr.VerdictDrop))
	require.Regexp(t, `ok +network +netns`, doctor())
	load("filter", []expr.Any{&expr.Counter{}, &expr.Verdict{Kind: expr.VerdictDrop}})
	require.Contains(t, doctor(), `nft insert rule inet "filter" "filter_FORWARD"`)
	load("firewalld", device(expr.MetaKeyIIFNAME, "forkd", expr.VerdictAccept), device(expr.MetaKeyOIFNAME, "forkd", expr.VerdictAccept), reject)
	require.Regexp(t, `ok +network +netns`, doctor())
	load("firewalld", reject)
	require.Regexp(t, `warn +network .*firewall-cmd(?s:.*)ok +network +user`, doctor())
	w.onHost(t, d.serve)
	require.Equal(t, hostAddress+"/", d.prober(t).probe(t, `fetch, "web.test"`))
}

func TestSegmentsFitAnUplinkWithASmallMTU(t *testing.T) {
	testenv.NotInLab(t)
	w := newInternet(t)
	listener := w.listen(t, w.server(t, "one.test")+":7")
	w.onHost(t, func() error {
		return netlink.LinkSetMTU(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "world"}}, 1300)
	})
	b := w.daemon(t, "FORKD_NETWORK=netns").prober(t)
	require.Equal(t, "True", b.eval(t, `kept = connect("one.test"); kept.getsockopt(6, socket.TCP_MAXSEG) <= 1260`))
	conn, err := listener.Accept()
	require.NoError(t, err)
	file, err := conn.(*net.TCPConn).File()
	require.NoError(t, errors.Join(err, conn.Close()))
	defer file.Close()
	size, err := unix.GetsockoptInt(int(file.Fd()), unix.IPPROTO_TCP, unix.TCP_MAXSEG)
	require.NoError(t, err)
	require.LessOrEqual(t, size, 1260)
}
