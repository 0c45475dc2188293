package e2e

import (
	"encoding/json"
	"errors"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/config/datadir"
)

func TestCommandLine(t *testing.T) {
	testenv.NotInLab(t)
	d := newDir(t) // no daemon: the first command starts one
	ids := strings.Fields(d.ok(t, "fork", "-n", "2", "--label", "team=a\x1b[2J", "--env", "A=b"))
	require.Len(t, ids, 2)

	t.Run("exec passes on output, input and status", func(t *testing.T) {
		require.Equal(t, outcome{"b\xff", "in", 7}, d.forkdWithInput("in", "exec", "-i", ids[0], "--", "bash", "-c", `printf "$A\377"; cat >&2; exit 7`))
		require.Equal(t, 128+15, d.forkd("exec", "--target", ids[0]+":8888", "--", "sh", "-c", "kill $$").status)
		require.Equal(t, 124, d.forkd("exec", ids[0], "--timeout-secs", "0.2", "--", "sleep", "9000").status)
	})
	t.Run("eval", func(t *testing.T) {
		require.Equal(t, "hi\n45", d.ok(t, "eval", ids[0], "print('hi'); int(np.arange(10).sum())"))
		require.Equal(t, outcome{stdout: "7\n"}, d.forkdWithInput("\xff\xfe3\x00+\x004\x00\r\x00\n\x00", "eval", ids[0], "-"))
		failed := d.forkd("eval", ids[0], "1 / 0")
		require.Equal(t, 1, failed.status)
		require.Contains(t, failed.stderr, "ZeroDivisionError")
	})
	t.Run("tables", func(t *testing.T) {
		table := d.ok(t, "ls")
		require.Contains(t, table, ids[1])
		require.NotContains(t, table, "\x1b")
		require.Regexp(t, `python +ready`, d.ok(t, "images"))
		require.Regexp(t, `ok +snapshot +python is ready`, d.ok(t, "doctor"))
	})
	t.Run("run removes its sandbox, also when interrupted", func(t *testing.T) {
		require.Equal(t, outcome{stdout: "-n x\n", status: 3}, d.forkd("run", "sh", "-c", `printf '%s %s\n' "$0" "$1"; exit 3`, "-n", "x"))
		interrupted := d.command("run", "--timeout-secs", "0", "--", "sleep", "9000")
		require.NoError(t, interrupted.Start())
		eventually(t, "it has its sandbox", func() bool { return strings.Count(d.ok(t, "ls"), "running") == 3 })
		require.NoError(t, interrupted.Process.Signal(syscall.SIGINT))
		require.Error(t, interrupted.Wait())
		require.Equal(t, 130, interrupted.ProcessState.ExitCode())
		require.Len(t, d.vmms(), 2)
	})
	t.Run("mistakes", func(t *testing.T) {
		for _, mistake := range []struct {
			line   string
			status int
			cause  string
		}{
			{"exec absent -- true", 125, "sandbox absent not found"},
			{"shell absent", 125, "sandbox absent not found"},
			{"exec " + ids[0] + " -- absent", 127, "command not found"},
			{"exec " + ids[0] + " -- /etc", 126, "permission denied"},
			{"fork --at 1", 2, "needs a sandbox's id"},
			{"explore --repo-path /a -- true", 2, "needs --repo"},
			{"run --tag absent -- true", 125, "snapshot absent not found"},
			{"fork -n 0", 1, "from 1 to 1000"},
			{"ls --daemon-token wrong", 1, "token is wrong"},
			{"ls --daemon-url 127.0.0.1:1", 1, "is not like http://"},
			{"ls --daemon-url http://127.0.0.1:1", 1, "does not answer"},
			{"fork -n many", 2, `"many"`},
			{"exec -- true", 2, "id is required"},
			{"kill", 2, "either ids"},
			{"snapshot", 2, `"tag" not set`},
			{"frok", 2, "fork"},
		} {
			result := d.forkd(strings.Fields(mistake.line)...)
			require.Equal(t, mistake.status, result.status, mistake.line)
			require.Contains(t, result.stderr, mistake.cause)
		}
	})
	t.Run("stop leaves sandboxes for the next daemon, and kill ends them", func(t *testing.T) {
		address, err := datadir.ReadAddress(d.dir)
		require.NoError(t, err)
		d.ok(t, "stop")
		require.False(t, isAlive(address.Pid))
		require.Contains(t, d.ok(t, "logs"), address.URL)
		d.ok(t, "kill", ids[0])
		var left []api.Sandbox
		require.NoError(t, json.Unmarshal([]byte(d.ok(t, "ls", "--json")), &left))
		require.Len(t, left, 1)
		require.Equal(t, ids[1], left[0].ID)
		d.ok(t, "kill", "--all")
		require.Empty(t, d.leftovers())
	})
}

func TestLogsByTheStartOfAnID(t *testing.T) {
	testenv.RequireVMs(t)
	b := shared.one(t)
	shared.ok(t, "exec", b.ID[3:11], "sh", "-c", "echo '<2>a word of the kernel' >/dev/kmsg")
	eventually(t, "the console has it", func() bool { return strings.Contains(shared.ok(t, "logs", b.ID[:11]), "a word of the kernel") })
	require.Contains(t, shared.ok(t, "logs"), "level=INFO")
}

func TestFirstUseByTwoClientsAtOnce(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	d := newDir(t)
	require.NoError(t, errors.Join(os.RemoveAll(d.dir+"/snapshots"), os.RemoveAll(d.dir+"/layers")))
	var results [2]outcome
	var clients sync.WaitGroup
	for i := range results {
		clients.Go(func() { results[i] = d.forkd("run", "--", "echo", "first") })
	}
	clients.Wait()
	for _, result := range results {
		require.Equal(t, "first\n", result.stdout, result.stderr)
	}
	require.Contains(t, results[0].stderr+results[1].stderr, "booting the parent")
	require.Len(t, entries(t, d.dir+"/snapshots"), 1)
}

func TestInterruptedSetupLeavesNothingHalfMade(t *testing.T) {
	testenv.NotInLab(t)
	d := newDir(t)
	require.NoError(t, errors.Join(os.RemoveAll(d.dir+"/snapshots"), os.RemoveAll(d.dir+"/layers")))
	interrupt := func(signal syscall.Signal) {
		setup := d.command("setup")
		require.NoError(t, setup.Start())
		eventually(t, "the parent boots", func() bool { return len(d.vmms()) > 0 })
		require.NoError(t, setup.Process.Signal(signal))
		require.Error(t, setup.Wait())
	}
	interrupt(syscall.SIGINT)
	require.Empty(t, d.leftovers())
	require.Empty(t, entries(t, d.dir+"/snapshots"))

	// After SIGKILL, whatever runs next clears up.
	interrupt(syscall.SIGKILL)
	require.Equal(t, "[]", d.ok(t, "images", "--json"))
	require.Empty(t, d.leftovers())
	require.Empty(t, entries(t, d.dir+"/snapshots"))
}

func TestRepeatedSetupChangesNothing(t *testing.T) {
	d := newDir(t)
	before := entries(t, d.dir+"/snapshots")[0].Name()
	d.ok(t, "setup")
	require.Equal(t, before, entries(t, d.dir+"/snapshots")[0].Name())
}

func TestAutoTakesTheBestHypervisorThatWorks(t *testing.T) {
	wanted := "qemu"
	if _, absent := host.FindProgram(os.Getenv("FORKD_FIRECRACKER"), "firecracker"); absent == nil && host.CheckKVM() == nil {
		wanted = "firecracker"
	}
	require.Regexp(t, `ok +hypervisor +`+wanted, newDir(t, "FORKD_HYPERVISOR=auto").ok(t, "doctor"))
}

// exitsWith runs forkd, which must end with the status and name the cause.
func (d *daemon) exitsWith(t *testing.T, status int, cause string, args ...string) {
	t.Helper()
	result := d.forkd(args...)
	require.Equal(t, status, result.status, "%v: %s", args, result.stderr)
	require.Contains(t, result.stderr, cause, args)
}
