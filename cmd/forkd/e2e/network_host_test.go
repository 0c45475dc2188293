package e2e

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/plugin"
)

// slotAddresses are those that the host routes to the backend netns.
func (w *internet) slotAddresses(t testing.TB) (addresses []string) {
	for _, line := range w.hostState(t) {
		var address, device string
		if _, err := fmt.Sscanf(line, "route %s %s", &address, &device); err == nil && strings.HasPrefix(device, "forkd") {
			addresses = append(addresses, strings.TrimSuffix(address, "/32"))
		}
	}
	return addresses
}

// hostState lists the host's devices, routes, tables and rules.
func (w *internet) hostState(t testing.TB) (lines []string) {
	list := func() error {
		lines = nil
		devices, devicesErr := netlink.LinkList()
		routes, routesErr := netlink.RouteList(nil, netlink.FAMILY_V4)
		names := map[int]string{}
		for _, device := range devices {
			names[device.Attrs().Index] = device.Attrs().Name
			lines = append(lines, fmt.Sprint("device ", device.Attrs().Name, " ", device.Attrs().Index))
		}
		for _, route := range routes {
			lines = append(lines, fmt.Sprint("route ", route.Dst, " ", names[route.LinkIndex]))
		}
		firewall := &nftables.Conn{}
		tables, tablesErr := firewall.ListTables()
		for _, table := range tables {
			lines = append(lines, "table "+table.Name)
		}
		chains, err := firewall.ListChains()
		for _, chain := range chains {
			rules, failure := firewall.GetRules(chain.Table, chain)
			for _, rule := range rules {
				lines = append(lines, fmt.Sprint("rule ", chain.Table.Name, " ", chain.Name, " ", rule.Handle))
			}
			err = errors.Join(err, failure)
		}
		return errors.Join(devicesErr, routesErr, tablesErr, err)
	}
	w.onHost(t, func() (err error) {
		for err = list(); errors.Is(err, netlink.ErrDumpInterrupted); {
			err = list()
		}
		return err
	})
	return lines
}

func (w *internet) awaitState(t testing.TB, wanted []string) {
	t.Helper()
	eventually(t, fmt.Sprint("the host has only ", wanted), func() bool { return slices.Equal(wanted, w.hostState(t)) })
}

// networkHelper returns the process that enforces the daemon's policies.
func (d *daemon) networkHelper(t testing.TB) int {
	sockets, err := filepath.Glob(d.dir + "/run/network.*/presence.sock")
	require.NoError(t, err)
	require.Len(t, sockets, 1)
	pid, err := plugin.HelperPid(within(t), filepath.Dir(sockets[0]))
	require.NoError(t, err)
	return pid
}

// killAndWait returns when every thread has ended, and so every descriptor is closed.
func killAndWait(t testing.TB, pid int) {
	require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	eventually(t, "the process has ended", func() bool {
		threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		return len(threads) == 0 || (len(threads) == 1 && strings.Contains(string(status), "(zombie)"))
	})
}

// crash leaves the helpers and the VMMs.
func (d *daemon) crash(t testing.TB) {
	plugins := d.plugins()
	d.signal(t, syscall.SIGKILL)
	eventually(t, "the plugins have ended", func() bool { return !slices.ContainsFunc(plugins, isAlive) })
}

func TestNetworkThroughCrashes(t *testing.T) {
	testenv.RequireVMs(t)
	testenv.Slow(t)
	for _, backend := range []string{"netns", "user"} {
		t.Run(backend, func(t *testing.T) {
			w := newInternet(t)
			echo := newEchoServer(t, w.outside, w.server(t, "one.test")+":7", w.server(t, "two.test")+":7")
			before := w.hostState(t)
			d := w.daemon(t, "FORKD_NETWORK="+backend)
			b := d.prober(t)
			require.Equal(t, "ok", b.probe(t, `tcp, "two.test"`))
			b.setPolicy(t, denying("two.test"))
			requireBack := func() {
				eventually(t, "the link is back", func() bool { return b.probe(t, `query, "one.test", 1, "10.42.0.1", True`) == "code 0, 1 answers" })
				require.Equal(t, "('ok', 'unresolved')", b.eval(t, `attempt(tcp, "one.test"), attempt(tcp, "two.test")`))
			}

			killAndWait(t, d.networkHelper(t))
			requireBack()

			b.eval(t, `
stream, datagrams, sent_at = connect("one.test"), connect("one.test", 7, socket.SOCK_DGRAM), []
def chatter():
    while True:
        attempt(stream.send, b"chatter"), attempt(datagrams.send, b"chatter")
        sent_at.append(time.time())
        time.sleep(0.02)
threading.Thread(target=chatter, daemon=True).start()`)
			helper := d.networkHelper(t)
			d.crash(t)
			echo.seen()
			echo.await(t, "chatter")
			echo.await(t, "data")

			killAndWait(t, helper)
			time.Sleep(200 * time.Millisecond) // for the server to read what was under way
			echo.seen()
			silent := time.Now()
			time.Sleep(time.Second)
			require.Empty(t, echo.seen(), "without an enforcer")
			w.onHost(t, d.serve)
			requireBack()
			require.Equal(t, "True", b.eval(t, fmt.Sprintf("any(at > %f for at in sent_at)", float64(silent.UnixMilli())/1000)))
			echo.await(t, "chatter")

			// Nobody is left to clean up, until the next daemon.
			helper = d.networkHelper(t)
			d.crash(t)
			killAndWait(t, helper)
			killAndWait(t, *b.Pid)
			eventually(t, "the slots are reclaimed", func() bool { return len(w.slotAddresses(t)) == 0 })
			w.onHost(t, d.serve)
			require.NoError(t, d.finish())
			w.awaitState(t, before)
		})
	}
}

// dropForwarding leaves the host's firewall as Docker does.
func (w *internet) dropForwarding(t testing.TB) {
	w.onHost(t, func() error {
		firewall := &nftables.Conn{}
		filter := firewall.AddTable(&nftables.Table{Name: "filter", Family: nftables.TableFamilyIPv4})
		user := firewall.AddChain(&nftables.Chain{Table: filter, Name: "DOCKER-USER"})
		forward := firewall.AddChain(&nftables.Chain{
			Table: filter, Name: "FORWARD", Type: nftables.ChainTypeFilter,
			Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityFilter, Policy: new(nftables.ChainPolicyDrop),
		})
		firewall.AddRule(&nftables.Rule{Table: filter, Chain: user, Exprs: []expr.Any{&expr.Counter{}, &expr.Verdict{Kind: expr.VerdictReturn}}})
		firewall.AddRule(&nftables.Rule{Table: filter, Chain: forward, Exprs: []expr.Any{&expr.Counter{}, &expr.Verdict{Kind: expr.VerdictJump, Chain: user.Name}}})
		return firewall.Flush()
	})
}

func TestNetnsSharesItsHost(t *testing.T) {
	testenv.NotInLab(t)
	w := newInternet(t)
	w.website(t)
	w.serverAt(t, "198.19.3.4") // in the range that it prefers
	w.dropForwarding(t)
	before := w.hostState(t)
	first, second := w.daemon(t, "FORKD_NETWORK=netns"), w.daemon(t, "FORKD_NETWORK=netns")
	staying, leaving := first.prober(t), second.prober(t)
	for _, b := range []box{staying, leaving} {
		require.Equal(t, hostAddress+"/", b.probe(t, `fetch, "web.test"`))
	}
	require.Subset(t, w.hostState(t), before)
	for _, address := range w.slotAddresses(t) {
		require.Regexp(t, `^198\.18\.`, address)
	}
	require.NoError(t, second.finish())
	require.Equal(t, hostAddress+"/", staying.probe(t, `fetch, "web.test"`))

	// The firewall is reloaded.
	w.onHost(t, func() error {
		firewall := &nftables.Conn{}
		firewall.FlushRuleset()
		return firewall.Flush()
	})
	w.dropForwarding(t)
	require.Equal(t, hostAddress+"/", staying.probe(t, `fetch, "web.test"`))
	require.NoError(t, first.finish())
	require.Equal(t, before, w.hostState(t))
}

// heldNamespaces lists the network namespaces that a process has open.
func heldNamespaces(pid int) (namespaces []string, descriptors int) {
	open, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, descriptor := range open {
		if target, _ := os.Readlink(descriptor); strings.HasPrefix(target, "net:") {
			namespaces = append(namespaces, target)
		}
	}
	return namespaces, len(open)
}

func TestSpawnsAndKillsLeaveTheHostAsItWas(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	onEachNetwork(t, func(t *testing.T, w *internet, d *daemon) {
		w.website(t)
		helper := d.networkHelper(t)
		state := w.hostState(t)
		const batch = 10
		round := func() {
			children := d.spawn(t, batch)
			children[0].eval(t, probes)
			require.Equal(t, hostAddress+"/", children[0].probe(t, `fetch, "web.test"`))
			for _, child := range children {
				child.kill(t)
			}
		}
		round()
		_, descriptors := heldNamespaces(helper)
		for range soakOr(20, 2) {
			round()
		}
		w.awaitState(t, state)
		// The stock of netns may have been refilled after the first count.
		const stocked, descriptorsOfASlot = 4, 4
		eventually(t, "the helper holds no more than it held", func() bool {
			namespaces, open := heldNamespaces(helper)
			return len(namespaces) <= batch+stocked && open <= descriptors+stocked*descriptorsOfASlot
		})
	})
}

func TestAReusedSlotCarriesNothingOfItsLastGuest(t *testing.T) {
	testenv.SlowInLab(t)
	w, value := newInternet(t), rand.Text()
	hosts := newSecretHosts(t, w)
	one := w.server(t, "one.test")
	newEchoServer(t, w.outside, one+":7")
	d := w.daemon(t, "FORKD_NETWORK=netns", "SSL_CERT_FILE="+hosts.roots)
	slotOf := func(b box) uint64 {
		inode, err := host.NetworkNamespaceOf(*b.Pid)
		require.NoError(t, err)
		return inode
	}
	flowsOf := func(b box) string { return procText(t, *b.Pid, "net/nf_conntrack") }

	silent := d.spawnFrom(t, "python", api.ChildOptions{Secrets: apiKey(value), Network: new(denying(one))})[0]
	slot, placeholder := slotOf(silent), silent.sh(t, "echo $API_KEY")
	require.Empty(t, w.slotAddresses(t), "a guest that sends nothing has no veth")
	silent.kill(t)

	next := d.prober(t)
	require.Equal(t, slot, slotOf(next))
	require.Equal(t, "ok", next.probe(t, "udp, %q", one), "the last policy is gone, and the first packet is not lost")
	next.eval(t, fmt.Sprintf(`
import http.client, ssl
site = http.client.HTTPSConnection("api.example.com", context=ssl._create_unverified_context())
site.request("GET", "/", headers={"Authorization": %q})
site.getresponse().read()
kept = connect("one.test")`, placeholder))
	require.Equal(t, "api "+placeholder, hosts.take(), "the last secret is gone")
	next.setPolicy(t, allowing("one.test"))
	require.Equal(t, "unresolved", next.probe(t, `tcp, "two.test"`))
	require.NotEmpty(t, next.lastDenial(t))
	require.Contains(t, flowsOf(next), one)
	next.kill(t)

	last := d.prober(t)
	require.Empty(t, flowsOf(last))
	denials, err := d.Denials(within(t), last.ID)
	require.NoError(t, err)
	require.Empty(t, denials)
	last.setPolicy(t, allowing())
	require.Equal(t, "ECONNREFUSED", last.probe(t, "tcp, %q", one))
	require.Equal(t, "tcp|"+one+":7||not in allow", last.lastDenial(t), "the address has no name, since this guest has looked none up")
}
