package e2e

import (
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

func TestAGuestIsAWholeLinux(t *testing.T) {
	testenv.RequireVMs(t)
	b := shared.one(t)
	t.Run("modules load on demand", func(t *testing.T) {
		require.NotContains(t, b.sh(t, "cat /proc/modules"), "tun")
		require.Equal(t, "0", b.sh(t, "fincore --noheadings --raw --output PAGES $(find /lib/modules/$(uname -r)/ -name '*.ko*') | sort -u"), "none is in the parent's memory")
		b.sh(t, `ip tuntap add tun0 mode tun; ip link add br0 type bridge; ip link add near type veth peer name far
			truncate -s 1M /tmp/disk; losetup --find /tmp/disk; test -s /lib/modules/$(uname -r)/modules.dep`)
		// A batch that begins and ends is the least that nftables answers.
		b.eval(t, `import socket, struct
with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12) as s:
    s.send(b"".join(struct.pack("IHHII", 20, kind, 1, 0, 0) + struct.pack("!BBH", 0, 0, 10) for kind in (16, 17)))`)
		require.Contains(t, b.sh(t, "cat /proc/modules"), "nf_tables")
	})
	t.Run("a script may be longer than an argument", func(t *testing.T) {
		script := "wc -c <<'END'\n" + strings.Repeat("żółw $x \\\n", 20_000) + "END\necho $# \"${#IFS}\""
		for _, args := range [][]string{api.Shell(script), {"/bin/bash", "-l", "-c", script}, {"sh", "-c", script}} {
			require.Equal(t, "260000\n0 3\n", b.execWith(t, api.ExecRequest{Args: args}).Stdout)
		}
		_, err := shared.Exec(within(t), b.ID, api.ExecRequest{Args: api.Shell(strings.Repeat(":", 1<<20+1))})
		requireFileError(t, err, errdefs.Invalid, "the limit is 1 MiB")
	})
	t.Run("a terminal has a kind", func(t *testing.T) {
		process, err := shared.StartProcess(within(t), b.ID, api.ProcessRequest{Args: shell("clear && echo $TERM >/tmp/term"), PTY: &api.Window{Cols: 80, Rows: 24}})
		require.NoError(t, err)
		eventually(t, "it has ended", func() bool { return b.try(t, "test -s /tmp/term").ExitCode == 0 })
		require.Equal(t, "xterm-256color", b.sh(t, "cat /tmp/term"), process.ID)
	})
	t.Run("every entry point has one PATH", func(t *testing.T) {
		b.sh(t, "python3 -m venv --without-pip /opt/venv")
		const path = "/opt/venv/bin:/usr/bin:/bin"
		children, err := shared.Fork(within(t), b.ID, api.ChildOptions{Env: map[string]string{"PATH": path}})
		child := shared.own(t, children, err)[0]
		for _, shell := range []string{"bash", "sh"} {
			require.Equal(t, path+"\n", child.execWith(t, api.ExecRequest{Args: []string{shell, "-lc", "echo $PATH"}, User: "user"}).Stdout)
		}
		require.Equal(t, "'/opt/venv'", child.eval(t, "__import__('sys').prefix"))
	})
}

func TestEditsOfHostsLastAndTheOwnNameResolves(t *testing.T) {
	testenv.SlowInLab(t)
	b := shared.one(t)
	b.sh(t, "echo '192.0.2.7 added' >>/etc/hosts; echo 'search edited' >>/etc/resolv.conf")
	b.do(t, shared.Restart)
	const resolve = "getent hosts added $(hostname) | xargs"
	require.Equal(t, "192.0.2.7 added 127.0.1.1 "+b.ID, b.sh(t, resolve+"; grep -q edited /etc/resolv.conf"))
	for _, edit := range []string{"printf '192.0.2.7 added' >/etc/hosts", "sed -i /127.0.1.1/d /etc/hosts"} {
		b.sh(t, edit)
		child := b.fork(t, 1)[0]
		require.Equal(t, "192.0.2.7 added 127.0.1.1 "+child.ID, child.sh(t, resolve), edit)
	}
}

// requireResets has a program wait on two connections, of which the one that leaves the guest must end in a fork.
func requireResets(t *testing.T, w *internet, b box, service string) {
	go acceptAll(w.listen(t, w.server(t, "silent.test")+":7000"), func(conn net.Conn) {
		fmt.Fprint(conn, "!")
		_, _ = io.Copy(io.Discard, conn)
	})
	const program = `import socket
server = socket.create_server(("127.0.0.1", 0))
inner, accepted = socket.create_connection(server.getsockname()), server.accept()[0]
outer = socket.socket(socket.AF_INET6)
outer.connect(("::ffff:" + socket.gethostbyname("silent.test"), 7000))
outer.recv(1)
open("/tmp/waiting", "w")
try:
    outer.recv(1)
except OSError as error:
    inner.send(type(error).__name__.encode())
    open("/tmp/ended", "wb").write(accepted.recv(100))`
	require.NoError(t, failureOf(b.daemon.StartProcess(within(t), b.ID, api.ProcessRequest{Service: service, Args: []string{"python3", "-c", program}})))
	await := func(b box, name string) string {
		return b.inService(t, service, fmt.Sprintf("until test -e %s; do sleep 0.2; done; sleep 0.2; cat %[1]s", name)).Stdout
	}
	await(b, "/tmp/waiting")
	require.Equal(t, "ConnectionResetError", await(b.fork(t, 1)[0], "/tmp/ended"))
	require.NotZero(t, b.inService(t, service, "test -e /tmp/ended").ExitCode, "the source's connection is alive")
	b.do(t, b.daemon.Pause)
	require.Equal(t, "ConnectionResetError", await(b, "/tmp/ended"))
}

func failureOf[T any](_ T, err error) error { return err }

func TestAConnectionIsResetInAForkAndAfterAPause(t *testing.T) {
	testenv.SlowInLab(t)
	w := newInternet(t)
	requireResets(t, w, w.daemon(t, "FORKD_NETWORK=user").one(t), "")
}

func TestAnImageWithSystemdRunsItsUnits(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	d := newDaemon(t)
	d.ok(t, "from-image", stackPart(t, `postgresql|libicu|python|init\.d`), "--tag", "root")
	project := writeFiles(t, map[string]string{"Dockerfile": "FROM debian\nRUN systemctl enable redis-server\nCMD [\"/sbin/init\"]"})
	d.ok(t, "build", project, "--tag", "machine", "--entrypoint", "--build-context", "debian=snapshot://root")
	b := d.childOf(t, "machine")
	b.sh(t, "redis-cli set key kept")
	fork := b.fork(t, 1)[0]
	require.Equal(t, "systemd\nactive\nkept", fork.sh(t, "cat /proc/1/comm; systemctl restart redis-server; systemctl is-active redis-server; redis-cli get key"))
	require.Contains(t, fork.sh(t, "journalctl --unit redis-server"), "Started")
	require.Contains(t, fork.sh(t, "cat /proc/$(pidof redis-server)/cgroup"), "/workload/", "a fork renews it")

	t.Run("the agent is still supervised", func(t *testing.T) {
		_, _ = d.Exec(within(t), fork.ID, api.ExecRequest{Args: shell("kill -9 $PPID")})
		eventually(t, "it answers", func() bool {
			return failureOf(d.Exec(within(t), fork.ID, api.ExecRequest{Args: shell(":")})) == nil
		})
	})
	t.Run("a running sandbox can start it", func(t *testing.T) {
		require.Equal(t, "running\nPONG", d.childOf(t, "root").sh(t, "forkd systemd; systemctl start redis-server; redis-cli ping"))
	})
}

func TestASpawnHasAnySize(t *testing.T) {
	testenv.SlowInLab(t)
	d := newDaemon(t)
	_, err := d.CreateSnapshot(within(t), api.SnapshotRequest{Tag: "app", From: "python", Run: []string{"head -c 50M /dev/urandom >/data"}, Warm: "answer = 42"})
	require.NoError(t, err)
	sum, size := d.childOf(t, "app").sh(t, "md5sum /data"), api.ChildOptions{VCPUs: new(2), MemoryMiB: new(int64(768)), DiskMiB: new(int64(16 << 10))}
	before, _ := d.bytesBesideMemory(t)
	b := d.spawnFrom(t, "app", size)[0]
	const sizes = "echo $(nproc) $(awk '/MemTotal/ {print ($2 > 650000)}' /proc/meminfo) $(df -BG --output=size / | tail -1); md5sum /data"
	require.Equal(t, []string{"42", "2 1 16G\n" + sum}, []string{b.eval(t, "answer"), b.sh(t, sizes)})
	after, _ := d.bytesBesideMemory(t)
	require.Less(t, after-before, int64(25<<20), "the disk is shared")

	if testenv.InLab() {
		return // packing takes minutes there, and does not depend on the VMM
	}
	b.eval(t, "answer += 1")
	pack, branch := t.TempDir()+"/pack", b.branch(t)
	d.ok(t, "pack", "--tag", branch, "-o", pack)
	other := newDaemon(t)
	other.ok(t, "unpack", pack)
	moved := other.childOf(t, branch)
	require.Equal(t, []string{"43", "2 1 16G\n" + sum}, []string{moved.eval(t, "answer"), moved.sh(t, sizes)})
}
