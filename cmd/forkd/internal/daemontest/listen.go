package daemontest

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/pipetest"
)

var (
	// listeners are by address. Each has port 0, at which no real socket can be.
	listeners   sync.Map
	lastAddress atomic.Uint32
)

// Every Go client in the process, the CLI's too, is made from the default transport.
func init() {
	transport := http.DefaultTransport.(*http.Transport)
	dialSocket := transport.DialContext
	transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		if listener, ours := listeners.Load(address); ours {
			return listener.(*pipetest.Listener).Dial()
		}
		return dialSocket(ctx, network, address)
	}
}

func (d *Daemon) listen() net.Listener {
	if d.loopback {
		listener, err := net.Listen("tcp", cmp.Or(d.address, "127.0.0.1:0"))
		require.NoError(d.t, err)
		d.address = listener.Addr().String()
		return listener
	}
	if d.address == "" {
		n := lastAddress.Add(1)
		d.address = net.JoinHostPort(net.IPv4(127, 1, byte(n>>8), byte(n)).String(), "0")
	}
	address, err := net.ResolveTCPAddr("tcp", d.address)
	require.NoError(d.t, err)
	listener := pipetest.Listen(address)
	listeners.Store(d.address, listener)
	return listener
}

// Connect opens a connection to the daemon, whatever address it is given. It fits the DialContext of any library.
func (d *Daemon) Connect(ctx context.Context, _, _ string) (net.Conn, error) {
	return http.DefaultTransport.(*http.Transport).DialContext(ctx, "tcp", d.address)
}
