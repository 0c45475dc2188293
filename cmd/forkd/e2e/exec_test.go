package e2e

import (
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/testenv"
)

func TestExec(t *testing.T) {
	child := shared.spawnFrom(t, "python", api.ChildOptions{Env: map[string]string{"A": "spawn", "B": "spawn", "LANG": "POSIX"}})[0]

	t.Run("exit codes and signals", func(t *testing.T) {
		for script, code := range map[string]int{"true": 0, "exit 42": 42, "exit 255": 255, "kill -TERM $$": -15, "kill -KILL $$": -9} {
			result := child.try(t, script)
			require.Equal(t, code, result.ExitCode, script)
			require.False(t, result.TimedOut)
		}
	})
	t.Run("a session keeps its state through a timeout and a fork", func(t *testing.T) {
		in := func(b box, line string, timeout float64) api.ExecResult {
			return b.execWith(t, api.ExecRequest{Session: "main", Args: []string{line}, TimeoutSecs: &timeout})
		}
		require.Zero(t, in(child, "cd /srv; C=set", 0).ExitCode)
		require.True(t, in(child, "while :; do :; done", 1).TimedOut)
		fork := child.fork(t, 1)[0]
		defer fork.kill(t)
		require.Equal(t, "/srv spawn set\n", in(fork, "echo $PWD $A $C", 0).Stdout)
	})
	t.Run("code gives a value", func(t *testing.T) {
		result, err := shared.Eval(within(t), child.ID, api.EvalRequest{Code: "[b'a', (1.5,)]", AsValue: true, TimeoutSecs: new(0.0)})
		require.NoError(t, err)
		require.Equal(t, new(`["~bYQ==", {"~#tuple": [1.5]}]`), result.Result)
	})
	t.Run("what cannot start says why", func(t *testing.T) {
		for code, requests := range map[int]map[string]api.ExecRequest{
			127: {
				"no-such-tool: command not found": {Args: []string{"no-such-tool"}},
				"/absent: no such file":           {Args: []string{"/absent"}},
			},
			126: {
				"/etc/passwd: permission denied": {Args: []string{"/etc/passwd"}},
				"/etc/group: permission denied":  {Args: []string{"group"}, Env: map[string]string{"PATH": "/etc"}},
				"/absent is not a directory":     {Args: []string{"true"}, Cwd: "/absent"},
				`no user "nobody-at-all"`:        {Args: []string{"true"}, User: "nobody-at-all"},
			},
		} {
			for cause, request := range requests {
				result, steps := child.execWith(t, request), child.history(t)
				require.Equal(t, []int{code, code}, []int{result.ExitCode, *steps[len(steps)-1].ExitCode}, cause)
				require.Contains(t, result.Stderr, cause)
			}
		}
	})
	t.Run("arguments stay text", func(t *testing.T) {
		const odd = "$(id) `id`; 'é' \"\n*"
		require.Equal(t, odd, child.execWith(t, api.ExecRequest{Args: []string{"printf", "%s", odd}}).Stdout)
	})
	t.Run("a call's environment beats the spawn's, which beats the image's", func(t *testing.T) {
		result := child.execWith(t, api.ExecRequest{Args: shell("echo $A $B $LANG $HOME $GODEBUG"), Env: map[string]string{"A": "call"}})
		require.Equal(t, "call spawn POSIX /root\n", result.Stdout)
		require.Equal(t, "('spawn', 'POSIX')", child.eval(t, "import os; os.environ['A'], os.environ['LANG']"))
	})
	t.Run("user and working directory", func(t *testing.T) {
		result := child.execWith(t, api.ExecRequest{Args: shell("echo $(id -un) $HOME $PWD $(sudo id -u) >/dev/stdout"), User: "user"})
		require.Equal(t, api.ExecResult{Stdout: "user /home/user /home/user 0\n"}, api.ExecResult{Stdout: result.Stdout, Stderr: result.Stderr})
		require.Equal(t, "4242 7 /etc\n", child.execWith(t, api.ExecRequest{Args: shell("echo $(id -u) $(id -g) $PWD"), User: "4242:lp", Cwd: "/etc"}).Stdout)
	})
	t.Run("a background job neither holds the call nor dies with it", func(t *testing.T) {
		pid := child.sh(t, "(while sleep 1; do echo noise; : >/run/printed; done) & echo $!")
		child.sh(t, "until [ -e /run/printed ]; do sleep 0.2; done; kill "+strings.Fields(pid)[0])
	})
	t.Run("stdin", func(t *testing.T) {
		require.Empty(t, child.sh(t, "cat"))
		large := strings.Repeat("0123456789abcdef", 8<<16)
		require.Zero(t, child.execWith(t, api.ExecRequest{Args: []string{"true"}, Stdin: large}).ExitCode)
		part := large[:1<<20+5]
		require.True(t, part == child.execWith(t, api.ExecRequest{Args: []string{"cat"}, Stdin: part}).Stdout)
	})
	t.Run("output is exact", func(t *testing.T) {
		var every []byte
		for value := range 256 {
			every = append(every, byte(value))
		}
		encoded := base64.StdEncoding.EncodeToString(bytes.Repeat(every, 3))
		result := child.execWith(t, api.ExecRequest{Args: shell("tee /dev/stderr"), Stdin: encoded, Encoding: api.Base64})
		require.Equal(t, []string{encoded, encoded}, []string{result.Stdout, result.Stderr})
		wide := strings.Repeat("日本語", 100_000)
		require.True(t, wide == child.execWith(t, api.ExecRequest{Args: []string{"cat"}, Stdin: wide}).Stdout)
		require.Equal(t, "a\ufffdb", child.sh(t, `printf 'a\377b'`))
	})
}

// stubborn starts descendants that a signal to the process group would miss, and prints when they are up.
const stubborn = `trap '' TERM INT HUP
sleep 9001 &
setsid sleep 9002 &
(setsid sleep 9003 &)
perl -MSocket -e 'socket(S, PF_INET, SOCK_STREAM, 0); bind(S, sockaddr_in(8000, INADDR_ANY)) && listen(S, 1) or die; open(F, ">/run/up"); sleep 9004' &
until [ -e /run/up ]; do sleep 0.1; done
echo started; wait`

const survivors = `pgrep -cf '[s]leep 900[1-4]' || true; grep -c ':1F40 ' /proc/net/tcp || true`

func TestTimeoutKillsTheWholeTree(t *testing.T) {
	child := shared.one(t)
	// On a slow host the tree may not be up in time, which would prove nothing.
	var result api.ExecResult
	for seconds := 2.0; result.Stdout == "" && seconds < patience.Seconds(); seconds *= 2 {
		child.sh(t, "rm -f /run/up")
		result = child.execWith(t, api.ExecRequest{Args: shell(stubborn), TimeoutSecs: &seconds})
		require.True(t, result.TimedOut)
	}
	require.Equal(t, []any{"started\n", 124}, []any{result.Stdout, result.ExitCode})
	require.Equal(t, "0\n0", child.sh(t, survivors))
	require.Equal(t, "2", child.sh(t, "ls -d /sys/fs/cgroup/workload/*/ | wc -l"), "groups beside this command's and the interpreter's")
}

func TestCommandEndsWithItsCaller(t *testing.T) {
	testenv.SlowInLab(t)
	child := shared.one(t)
	ctx, hangUp := context.WithCancel(within(t))
	go func() {
		_, _ = shared.Exec(ctx, child.ID, api.ExecRequest{Args: shell(stubborn), TimeoutSecs: new(0.0)})
	}()
	child.sh(t, "until [ -e /run/up ]; do sleep 0.1; done")
	require.NotEqual(t, "0\n0", child.sh(t, survivors))
	hangUp()
	eventually(t, "the command is gone", func() bool { return child.sh(t, survivors) == "0\n0" })
}

func TestConcurrentCommandsKeepTheirOwnResults(t *testing.T) {
	child := shared.one(t)
	for i := range 8 {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			t.Parallel()
			result := child.try(t, fmt.Sprintf("(exit 99) & echo %d; exit %d", i, i))
			require.Equal(t, []any{fmt.Sprintln(i), i}, []any{result.Stdout, result.ExitCode})
		})
	}
}

func TestEmulatedKernelAvoidsTheInstructionThatQEMUGetsWrong(t *testing.T) {
	child := shared.one(t)
	if child.Isolation != "emulated" && !testenv.InLab() {
		t.Skip("the guest is not emulated")
	}
	require.NotContains(t, strings.Fields(child.sh(t, "grep flags /proc/cpuinfo")), "cx16")
	if testenv.InLab() {
		require.NotContains(t, strings.Fields(fsutil.Text("/proc/cpuinfo")), "cx16", "the lab's own kernel is emulated too")
		return
	}
	require.Equal(t, child.sh(t, "grep libc /proc/self/maps"), child.sh(t, "grep libc /proc/self/maps"), "or its translation is lost")
	require.Contains(t, child.sh(t, "/lib64/ld-linux-x86-64.so.2 --help"), "x86-64-v2 (supported")
}

func TestGuestIsAnOrdinaryDebian(t *testing.T) {
	testenv.NotInLab(t)
	child, route := shared.one(t), "default via 10.42.0.1 dev eth0"
	if strings.Contains(shared.log(), "network=none") {
		route = "" // so that a connection fails at once
	}
	for _, check := range [][2]string{
		{"cat <(echo fd) /dev/stdin </dev/null", "fd"},
		{"stat -c %a /dev/null /dev/zero /dev/full /dev/urandom /dev/tty /dev/ptmx /dev/fuse | sort -u", "666"},
		{"stat -c %a /tmp /var/tmp /dev/shm /run/lock | sort -u; stat -c %a /", "1777\n755"},
		{"stat -fc %T /proc /sys /sys/fs/cgroup /dev/pts /dev/mqueue | xargs", "proc sysfs cgroup2fs devpts mqueue"},
		{"script -qc tty /dev/null", "/dev/pts/0"},
		{"getent ahostsv4 localhost $(hostname) | awk '/STREAM/ {print $1}' | uniq | xargs", "127.0.0.1 127.0.1.1"},
		{"locale charmap; printf é | wc -m", "UTF-8\n1"},
		{"grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -f2 | sort -u; ls /proc/self/fd | xargs; umask", "0000000000000000\n0 1 2 3\n0022"},
		{"cat /proc/self/oom_score_adj", "0"},
		{"df -BG --output=size / | tail -1 | tr -d ' '", "10G"},
		{"ip -br addr show eth0 | awk '{print $3}'", "10.42.0.2/24"},
		{"ip route show default", route},
		{"setpriv --reuid 1000 --clear-groups unshare --user true && echo namespaces", "namespaces"},
		{"git init -q /tmp/r; echo 'a:;@echo made' | make -f -; curl --version | cut -c1-4 | sed -n 1p; test -s /etc/ssl/certs/ca-certificates.crt", "made\ncurl"},
	} {
		require.Equal(t, check[1], child.sh(t, check[0]), check[0])
	}
	require.Equal(t, "([1, 4], b'hello')", child.eval(t, `
import multiprocessing, os, socket
os.rename("/usr/share/zoneinfo", "/usr/share/moved")
def square(x): return x * x
with multiprocessing.Pool(2) as pool:
    squares = pool.map(square, [1, 2])
server = socket.create_server(("localhost", 0))
socket.create_connection(server.getsockname()).sendall(b"hello")
squares, server.accept()[0].recv(5)`))
}
