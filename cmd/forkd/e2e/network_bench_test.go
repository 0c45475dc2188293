package e2e

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/network/none"
)

// BenchmarkSpawnWithNetwork times a spawn alone, on a daemon that is at rest, against one without a network.
func BenchmarkSpawnWithNetwork(b *testing.B) {
	const spawns = 5
	spawn := func(d *daemon) func() float64 {
		// Saved under this backend, as a host's own parents are. A child of another's must change its default route.
		source := d.one(b)
		tag := source.branch(b)
		source.kill(b)
		return func() float64 {
			var times []float64
			for range spawns {
				time.Sleep(200 * time.Millisecond)
				began := time.Now()
				child := d.childOf(b, tag)
				times = append(times, time.Since(began).Seconds()*1000)
				child.kill(b)
			}
			return median(times)
		}
	}
	for _, backend := range []string{"netns", "user"} {
		b.Run(backend, func(b *testing.B) {
			w := newInternet(b)
			compare(b, [2]string{"none", backend}, spawn(w.daemon(b, "FORKD_NETWORK=none")), spawn(w.daemon(b, "FORKD_NETWORK="+backend)))
		})
	}
}

// BenchmarkDownload times 128 MiB from a server to a guest. On the bare tap, the
// server is in the tap's own namespace, and nothing is routed or filtered. The
// ratio is the backend's throughput as a share of the bare tap's.
func BenchmarkDownload(b *testing.B) {
	const size = 128 * mebibyte
	send := func(conn net.Conn) {
		for block, sent := make([]byte, mebibyte), 0; sent < size; sent += len(block) {
			_, _ = conn.Write(block)
		}
	}
	download := func(guest box, server string) func() float64 {
		return func() float64 {
			milliseconds, err := strconv.ParseFloat(guest.eval(b, fmt.Sprintf(`
block, left, began = bytearray(1 << 20), %d, time.monotonic()
with connect(%q, 80) as conn:
    while left:
        left -= conn.recv_into(block) or 1 / 0
(time.monotonic() - began) * 1000`, size, server)), 64)
			require.NoError(b, err)
			return milliseconds
		}
	}
	for _, backend := range []string{"netns", "user"} {
		b.Run(backend, func(b *testing.B) {
			w := newInternet(b)
			server := w.server(b)
			go acceptAll(w.listen(b, server+":80"), send)
			bare, namespace := onBareTap(b)
			go acceptAll(listenIn(b, namespace, network.GatewayAddress+":80"), send)
			compare(b, [2]string{backend, "bare"},
				download(w.daemon(b, "FORKD_NETWORK="+backend).prober(b), server), download(bare, network.GatewayAddress))
		})
	}
}

const bareTapPlugin = "bare-tap-plugin"

// onBareTap starts a guest on a tap that has nothing behind it but the gateway's address.
func onBareTap(b *testing.B) (box, *os.File) {
	namespace := newNamespace(b)
	inNamespace(b, namespace, func() error {
		tap := &netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: "tap0"}, Mode: netlink.TUNTAP_MODE_TAP}
		mac, macErr := net.ParseMAC(network.GatewayMAC)
		address, addressErr := netlink.ParseAddr(network.GatewayAddress + "/24")
		return errors.Join(macErr, addressErr, netlink.LinkAdd(tap), netlink.LinkSetHardwareAddr(tap, mac), netlink.AddrAdd(tap, address), netlink.LinkSetUp(tap))
	})
	self, err := os.Executable()
	require.NoError(b, err)
	plugins := b.TempDir()
	script := fmt.Sprintf("#!/bin/sh\nexec '%s' %s /proc/%d/fd/%d\n", self, bareTapPlugin, os.Getpid(), namespace.Fd())
	require.NoError(b, os.WriteFile(filepath.Join(plugins, "forkd-plugin-network-bare"), []byte(script), 0o700))
	return newDaemon(b, "FORKD_NETWORK=bare", "FORKD_PLUGIN_DIR="+plugins).prober(b), namespace
}

// The test program is that backend too.
func init() {
	if len(os.Args) == 3 && os.Args[1] == bareTapPlugin {
		network.Kind.Serve(func(env plugin.Env) network.NetworkServer { return bareTap{none.New(env), os.Args[2]} })
		os.Exit(0)
	}
}

type bareTap struct {
	network.NetworkServer
	namespace string
}

func (bareTap) Probe(context.Context, *network.ProbeRequest) (*network.Info, error) {
	return &network.Info{LinkKind: network.LinkKind_LINK_KIND_TAP}, nil
}

func (t bareTap) Prepare(context.Context, *network.Instance) (*network.Link, error) {
	return &network.Link{Kind: network.LinkKind_LINK_KIND_TAP, Namespace: t.namespace, Tap: "tap0"}, nil
}
