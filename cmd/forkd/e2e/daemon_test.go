package e2e

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/cgroups/v3"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

func TestSandboxesOutliveTheDaemonAndItsPlugins(t *testing.T) {
	d := newDaemon(t)
	token := d.token()
	pair := d.spawnFrom(t, "python", api.ChildOptions{N: new(2), Env: map[string]string{"FROM": "spawn"}, Labels: map[string]string{"a": "b"}})
	child, doomed := pair[0], pair[1]
	child.eval(t, "kept = 42")
	requireSame := func(t *testing.T) {
		now := child.refresh(t)
		require.Equal(t, []any{"running", *child.Pid, child.Labels, token}, []any{now.State, *now.Pid, now.Labels, d.token()})
		require.Equal(t, "(42, 'spawn')", child.eval(t, "import os; kept, os.environ['FROM']"))
	}

	t.Run("killed plugins are restarted", func(t *testing.T) {
		plugins := d.plugins()
		require.Len(t, plugins, 4)
		for _, pid := range plugins {
			require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
		}
		require.NoError(t, d.Kill(within(t), d.one(t).ID))
		requireSame(t)
	})
	t.Run("after SIGKILL the plugins go, and the next daemon adopts or mourns each sandbox", func(t *testing.T) {
		plugins := d.plugins()
		d.signal(t, syscall.SIGKILL)
		eventually(t, "the plugins have ended", func() bool { return !slices.ContainsFunc(plugins, isAlive) })
		require.NoError(t, syscall.Kill(*doomed.Pid, syscall.SIGKILL))
		eventually(t, "the VMM has ended", func() bool { return !isAlive(*doomed.Pid) })
		require.NoError(t, os.MkdirAll(d.dir+"/instances/vm-stray", 0o700))
		require.NoError(t, os.MkdirAll(d.dir+"/snapshots/snap-stray/layer", 0o700))
		require.NoError(t, d.serve())
		requireSame(t)
		eventually(t, "it has failed", func() bool { return doomed.refresh(t).State == "failed" })
		require.NoDirExists(t, d.dir+"/instances/vm-stray")
		require.NoDirExists(t, d.dir+"/snapshots/snap-stray")
	})
	t.Run("after SIGTERM other backends are refused, and the same ones adopt", func(t *testing.T) {
		d.signal(t, syscall.SIGTERM)
		require.True(t, d.process.ProcessState.Success())
		other := map[string]string{"qemu": "firecracker", "firecracker": "qemu"}[testenv.Hypervisor()]
		changed := &daemon{dir: d.dir, env: []string{"FORKD_HYPERVISOR=" + other}}
		require.Contains(t, changed.forkd("serve").stderr, "kill them before changing")
		require.NoError(t, d.serve())
		requireSame(t)
	})
}

func TestGuestThatPanicsFailsWithItsLastWords(t *testing.T) {
	pair := shared.spawn(t, 2)
	_, err := shared.Exec(within(t), pair[0].ID, api.ExecRequest{Args: shell("echo c >/proc/sysrq-trigger")})
	require.ErrorIs(t, err, errdefs.Conflict)
	eventually(t, "it has failed", func() bool { return pair[0].refresh(t).State == "failed" })
	require.Regexp(t, "(?s)^the guest's kernel panicked:.*Kernel panic", text(pair[0].refresh(t).Reason))
	_, err = shared.Ping(within(t), pair[0].ID)
	require.ErrorContains(t, err, "has failed")
	require.Equal(t, "2", pair[1].eval(t, "1 + 1"))
}

func TestDataDirectoryCanBeMovedAnywhere(t *testing.T) {
	testenv.NotInLab(t)
	d := newDaemon(t)
	require.NoError(t, d.finish())
	// Too long for a socket's address, and full of what command lines trip over.
	moved := filepath.Join(scratch, strings.Repeat("long", 30)+", é 'quoted' a=b")
	require.NoError(t, os.Rename(d.dir, moved))
	d.dir = moved
	require.NoError(t, d.serve())
	require.Equal(t, "45", d.one(t).eval(t, "int(np.arange(10).sum())"))
	info, err := os.Stat(moved + "/token")
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o600), info.Mode())
}

func TestSnapshotFromAnotherKernelOrANewerForkdNamesTheCause(t *testing.T) {
	testenv.SlowInLab(t)
	d := newDir(t)
	path := filepath.Join(d.dir, "snapshots", entries(t, d.dir+"/snapshots")[0].Name(), "manifest.json")
	rewrite := func(change func(manifest map[string]any)) {
		var manifest map[string]any
		require.NoError(t, fsutil.ReadJSON(path, &manifest))
		change(manifest)
		require.NoError(t, fsutil.WriteJSON(path, manifest))
	}
	rewrite(func(manifest map[string]any) { manifest["host_kernel"] = "2.6.32" })
	require.NoError(t, d.serve())
	d.one(t).kill(t)
	require.NoError(t, fsutil.WriteFile(filepath.Join(filepath.Dir(path), "vmstate"), []byte("no state"), 0o600))
	require.ErrorContains(t, failure(d.Spawn(within(t), api.SpawnRequest{SnapshotTag: "python"})), `made under Linux "2.6.32"`)
	require.NoError(t, d.finish())

	rewrite(func(manifest map[string]any) { manifest["format"] = 99 })
	require.Contains(t, d.forkd("serve").stderr, "upgrade forkd")
	require.Len(t, entries(t, d.dir+"/layers"), 1)
}

func TestDaemonThatCannotStartSaysWhyAndLeavesNothing(t *testing.T) {
	testenv.NotInLab(t)
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()
	misspelt := filepath.Join(t.TempDir(), "forkd.yaml")
	require.NoError(t, os.WriteFile(misspelt, []byte("hypervsor: qemu\n"), 0o600))

	causes := map[string][]string{
		"already in use":                    {"FORKD_LISTEN=" + taken.Addr().String()},
		`"hypervisor"`:                      {"FORKD_CONFIG=" + misspelt},
		`unknown storage backend "floppy"`:  {"FORKD_STORAGE=floppy"},
		"apt-get install qemu-system-x86":   {"FORKD_HYPERVISOR=qemu", "FORKD_QEMU=/absent/qemu"},
		"/absent/forkd-agent is missing":    {"FORKD_AGENT=/absent/forkd-agent"},
		`backend "firecracker" cannot work`: {"FORKD_HYPERVISOR=firecracker", "FORKD_FIRECRACKER=/bin/true"},
	}
	if cgroups.Mode() != cgroups.Unified {
		causes["needs a host with cgroup v2"] = []string{"FORKD_CGROUP_PARENT=/forkd", "KUBERNETES_SERVICE_HOST=127.0.0.1"}
	}
	if host.CheckKVM() != nil {
		causes["require_kvm is set"] = []string{"FORKD_REQUIRE_KVM=true"}
		causes["ssh -L"] = []string{"FORKD_LISTEN=0.0.0.0:0"}
	}
	for cause, env := range causes {
		for _, verb := range []string{"serve", "ls"} {
			parent := t.TempDir()
			result := (&daemon{dir: parent + "/data", env: env}).forkd(verb)
			require.Equal(t, 1, result.status, "%s with %s: %s", verb, env, result.stderr)
			require.Contains(t, result.stderr, cause)
			require.Empty(t, entries(t, parent), "%s with %s", verb, env)
			require.Empty(t, processes(func(pid int) bool {
				environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
				return strings.Contains(string(environment), parent)
			}))
		}
	}
}

func TestSecondDaemonOnOneDirectoryIsRefused(t *testing.T) {
	testenv.RequireVMs(t)
	second := shared.forkd("serve")
	require.NotZero(t, second.status)
	require.Contains(t, second.stderr, fmt.Sprintf("another daemon (pid %d", shared.process.Process.Pid))
	require.Equal(t, shared.URL(), shared.ok(t, "start"))
	require.Equal(t, "2", shared.one(t).eval(t, "1 + 1"))
}
