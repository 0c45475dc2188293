package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
)

func TestManyChildrenAllAnswer(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	count := soakOr(200, 24)
	d := newDaemon(t)
	capacity, err := d.Capacity(within(t))
	require.NoError(t, err)
	if capacity.Host.FreeMemoryMiB < int64(count*80) {
		t.Skipf("SKIPPING: it needs %d MiB of free memory", count*80)
	}
	children := d.spawn(t, count)
	d.signal(t, syscall.SIGKILL)
	require.NoError(t, d.serve())
	var all errgroup.Group
	for _, child := range children {
		all.Go(func() error {
			result, err := d.Eval(within(t), child.ID, api.EvalRequest{Code: "print(open('/etc/hostname').read(), end='')", TimeoutSecs: new(0.0)})
			if err == nil && result.Stdout != child.ID+"\n" {
				return fmt.Errorf("%s answers as %q", child.ID, result.Stdout)
			}
			return err
		})
	}
	require.NoError(t, all.Wait())
	require.Len(t, d.vmms(), count)
}

func TestStalledClientsHoldUpOnlyTheirOwnTenant(t *testing.T) {
	testenv.NotInLab(t)
	const limit = 8
	d := newTenantDaemon(t, "FORKD_LIMITS_OPEN_CALLS="+strconv.Itoa(limit))
	stalling, other := d.newTenant(t, "stalling", api.Quota{}), d.newTenant(t, "other", api.Quota{})
	send := func(route, token, rest string) (net.Conn, *bufio.Reader) {
		conn, err := net.Dial("tcp", strings.TrimPrefix(d.URL(), "http://"))
		require.NoError(t, err)
		t.Cleanup(func() { conn.Close() })
		require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute))) // less than an idle connection lasts
		fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer %s\r\n%s\r\n", route, token, rest)
		return conn, bufio.NewReader(conn)
	}
	var stalled net.Conn
	for range limit {
		var reply *bufio.Reader
		stalled, reply = send("POST /v1/sandboxes", stalling.token(), "Content-Length: 9\r\nExpect: 100-continue\r\n")
		expect(t, reply, "100 Continue")
	}
	stalling.requireRefusals(t, []refusal{{"GET /v1/sandboxes", "", http.StatusTooManyRequests, "limits.open_calls"}})
	require.Empty(t, other.tags(t, "no=match"))
	stalled.Close()
	eventually(t, "it has room again", func() bool { return failure(stalling.Sandboxes(within(t))) == nil })

	// A stranger keeps no connection, even with a body that it never sends.
	for route, status := range map[string]string{"POST /v1/sandboxes": "401 Unauthorized", "GET /healthz": "200 OK", "GET /ui/": "200 OK"} {
		_, reply := send(route, "wrong", "Content-Length: 9\r\n")
		answer, err := io.ReadAll(reply)
		require.NoError(t, err, route)
		require.Contains(t, string(answer), status)
	}
}

// BenchmarkTenTimesAsMany compares a daemon that has 20 paused sandboxes and 100 snapshots with one that has ten times as many.
func BenchmarkTenTimesAsMany(b *testing.B) {
	var daemons [2]*daemon
	for i, count := range []int{20, 200} {
		daemons[i] = newDaemon(b)
		for range count / 10 {
			for _, child := range daemons[i].spawn(b, 10) {
				child.do(b, child.daemon.Pause)
				for range 5 {
					require.NoError(b, failure(child.daemon.Branch(within(b), child.ID, api.BranchRequest{})))
				}
			}
		}
	}
	for name, work := range map[string]func(*testing.B, *daemon){
		"list-sandboxes": func(b *testing.B, d *daemon) { require.NoError(b, failure(d.Sandboxes(within(b)))) },
		"list-snapshots": func(b *testing.B, d *daemon) { require.NoError(b, failure(d.Snapshots(within(b)))) },
		"spawn":          func(b *testing.B, d *daemon) { d.one(b).kill(b) },
		"restart":        func(b *testing.B, d *daemon) { d.signal(b, syscall.SIGTERM); require.NoError(b, d.serve()) },
	} {
		b.Run(name, func(b *testing.B) {
			on := func(d *daemon) func() float64 {
				return func() float64 {
					began := time.Now()
					work(b, d)
					return time.Since(began).Seconds() * 1000
				}
			}
			compare(b, [2]string{"usual", "tenfold"}, on(daemons[0]), on(daemons[1]))
		})
	}
}
