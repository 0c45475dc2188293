package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/base/testenv/rig"
)

func requireRig(t testing.TB) {
	t.Helper()
	testenv.NotInLab(t)
	if err := rig.Check(); err != nil {
		testenv.Missing(t, err)
	}
}

func newStore(t testing.TB) *rig.Store {
	requireRig(t)
	store, err := rig.StartStore(t.TempDir())
	t.Cleanup(store.Stop)
	require.NoError(t, err)
	return store
}

// cable passes connections on. While it is cut it passes nothing and closes nothing, as a dead network does.
type cable struct {
	net.Listener
	cut sync.RWMutex
}

func newCable(t testing.TB, to string) *cable {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	c := &cable{Listener: listener}
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", to)
			if err != nil {
				near.Close()
				continue
			}
			go c.carry(near, far)
			go c.carry(far, near)
		}
	}()
	return c
}

func (c *cable) carry(from, to net.Conn) {
	defer to.Close()
	for buffer := make([]byte, 64<<10); ; {
		count, err := from.Read(buffer)
		c.cut.RLock()
		_, failure := to.Write(buffer[:count])
		if c.cut.RUnlock(); err != nil || failure != nil {
			return
		}
	}
}

// fleet is a cluster on real components, whose nodes have the shipped service account.
type fleet struct {
	store *rig.Store
	kube  *rig.Kubernetes
	nodes []*node
	env   []string
}

type node struct {
	*daemon
	name, peerAddress string
	// toAPI and fromPeers are nil unless the node was made to be cut off.
	toAPI, fromPeers *cable
}

// shortLease is for tests that wait for one to run out. It is long enough for a busy host.
const shortLease = "FORKD_CLUSTER_LEASE_SECS=12"

func newFleet(t testing.TB, count int, env ...string) *fleet {
	f := &fleet{store: newStore(t), env: env}
	var err error
	f.kube, err = rig.StartKubernetes(t.TempDir())
	t.Cleanup(f.kube.Stop)
	require.NoError(t, err)
	for range count {
		f.add(t, false)
	}
	return f
}

func (f *fleet) add(t testing.TB, withCables bool) {
	n := &node{name: fmt.Sprint("node-", len(f.nodes)), peerAddress: "127.0.0.1:" + rig.FreePort()}
	apiAddress, advertised := f.kube.Address, n.peerAddress
	if withCables {
		n.toAPI, n.fromPeers = newCable(t, apiAddress), newCable(t, advertised)
		apiAddress, advertised = n.toAPI.Addr().String(), n.fromPeers.Addr().String()
	}
	settings, err := f.kube.Settings(n.name, apiAddress)
	require.NoError(t, err)
	n.daemon = newDir(t, slices.Concat(settings, f.store.Settings(), []string{
		allowTenants, "FORKD_NETWORK=none", "FORKD_CLUSTER_LISTEN=" + n.peerAddress, "FORKD_CLUSTER_ADDRESS=" + advertised,
	}, f.env)...)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the log of %s:\n%s", n.name, n.log())
		}
	})
	require.NoError(t, n.serve())
	f.nodes = append(f.nodes, n)
	for _, each := range f.nodes {
		each.awaitState(t, n, api.NodeReady)
	}
}

// awaitState waits for what this node says of another.
func (n *node) awaitState(t testing.TB, other *node, state string) {
	t.Helper()
	eventually(t, other.name+" is "+state, func() bool {
		nodes, err := n.Nodes(within(t))
		require.NoError(t, err)
		return slices.ContainsFunc(nodes, func(each api.Node) bool { return each.Name == other.name && each.State == state })
	})
}

// hosting returns sandboxes on this node, each with a variable and a file that have its id.
func (n *node) hosting(t testing.TB, count int) (boxes []box) {
	t.Helper()
	for len(boxes) == 0 {
		if b := n.one(t); b.Node == n.name {
			boxes = append(boxes, b)
		} else {
			defer b.kill(t) // until then, it makes that node the worse choice
		}
	}
	if count > 1 {
		boxes = append(boxes, boxes[0].fork(t, count-1)...)
	}
	for _, b := range boxes {
		require.Equal(t, n.name, b.Node)
		b.eval(t, fmt.Sprintf("mine = %q; open('/srv/mine', 'w').write(mine)", b.ID))
	}
	return boxes
}

func (b box) through(n *node) box { return box{b.Sandbox, n.daemon} }

func (b box) requireOwnState(t testing.TB) {
	t.Helper()
	require.Equal(t, "True", b.eval(t, fmt.Sprintf("mine == open('/srv/mine').read() == %q", b.ID)))
}

// crash ends the daemon and its VMs, as the loss of a host does.
func (n *node) crash(t testing.TB) {
	n.signal(t, syscall.SIGKILL)
	for _, pid := range n.vmms() {
		require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	}
	eventually(t, "its VMs are gone", func() bool { return len(n.vmms()) == 0 })
}

func (f *fleet) vmCount() (count int) {
	for _, n := range f.nodes {
		count += len(n.vmms())
	}
	return count
}

// writes returns how many the API server has taken, by resource.
func (f *fleet) writes(t testing.TB) map[string]int {
	var metrics string
	require.NoError(t, f.kube.Call(http.MethodGet, "/metrics", nil, &metrics))
	counts := map[string]int{}
	for lines := bufio.NewScanner(strings.NewReader(metrics)); lines.Scan(); {
		labels, value, _ := strings.Cut(lines.Text(), "} ")
		_, resource, _ := strings.Cut(labels, `,resource="`)
		resource, _, _ = strings.Cut(resource, `"`)
		if strings.HasPrefix(labels, "apiserver_request_total{") && slices.ContainsFunc([]string{"POST", "PUT", "PATCH", "DELETE"}, func(verb string) bool {
			return strings.Contains(labels, `verb="`+verb+`"`)
		}) {
			count, err := strconv.Atoi(value)
			require.NoError(t, err)
			counts[resource] += count
		}
	}
	return counts
}

func (d *daemon) fetchText(t testing.TB, path string) string {
	request, err := http.NewRequestWithContext(within(t), http.MethodGet, d.URL()+path, nil)
	require.NoError(t, err)
	request.Header = d.bearer()
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.Equal(t, http.StatusOK, response.StatusCode, string(body))
	return string(body)
}
