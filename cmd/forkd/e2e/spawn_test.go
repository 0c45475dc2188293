package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
)

func TestChildrenHaveSeparateMemoryAndDisks(t *testing.T) {
	// The bytes are on the disk, and read back from it.
	const write, read = "echo %s >/srv/mine; sync", "echo 3 >/proc/sys/vm/drop_caches; cat /srv/mine"
	pair := shared.spawn(t, 2)
	for i, child := range pair {
		child.eval(t, fmt.Sprintf("mine = np.full(10**5, %d)", i+1))
		child.sh(t, fmt.Sprintf(write, child.ID))
	}
	for i, child := range pair {
		require.Equal(t, strconv.Itoa((i+1)*100000), child.eval(t, "int(mine.sum())"))
		require.Equal(t, child.ID, child.sh(t, read))
	}
	later := shared.one(t)
	require.Equal(t, "False", later.eval(t, "'mine' in globals()"))
	require.Contains(t, later.try(t, read).Stderr, "No such file")
}

func TestEachChildIsItsOwnMachine(t *testing.T) {
	const draw = `import os, random, socket
[os.urandom(8).hex(), random.random(), np.random.rand(), np.random.randn(), np.random.default_rng().random(),
 open("/proc/sys/kernel/random/uuid").read(), open("/etc/machine-id").read(), socket.gethostname(), open("/etc/hostname").read()]`
	seen := map[string]bool{}
	for _, child := range shared.spawn(t, 4) {
		values := strings.Split(strings.Trim(child.eval(t, draw), "[]"), ", ")
		require.Equal(t, "'"+child.ID+"'", values[7])
		for _, value := range values {
			seen[value] = true
		}
	}
	require.Len(t, seen, 4*9, "children drew the same value: %v", seen)
}

func TestReseedingCanBeDeclinedExceptForTheKernel(t *testing.T) {
	twins := shared.spawnFrom(t, "python", api.ChildOptions{N: new(2), Reseed: new(false)})
	const seeded, kernel = "import random; random.random(), np.random.rand()", "import os; os.urandom(8)"
	require.Equal(t, twins[0].eval(t, seeded), twins[1].eval(t, seeded))
	require.NotEqual(t, twins[0].eval(t, kernel), twins[1].eval(t, kernel))
}

// requireRightClock reads the guest's clock between two readings of the host's.
func requireRightClock(t *testing.T, b box) {
	t.Helper()
	before := time.Now()
	nanos, err := strconv.ParseInt(b.eval(t, "__import__('time').time_ns()"), 10, 64)
	require.NoError(t, err)
	require.WithinRange(t, time.Unix(0, nanos), before.Add(-time.Second), time.Now().Add(time.Second))
}

func TestClockIsRightInAChildOfAnOldSnapshot(t *testing.T) {
	testenv.RequireVMs(t)
	detail, err := shared.SnapshotInfo(within(t), "python")
	require.NoError(t, err)
	time.Sleep(time.Until(time.Unix(detail.CreatedAtUnix+5, 0)))
	child := shared.one(t)
	requireRightClock(t, child)
	time.Sleep(2 * time.Second) // and it runs at the right rate
	requireRightClock(t, child)
}

func TestMatrixProduct(t *testing.T) {
	// Each entry of a@b is the sum of i*k over k, so the total is 200 * (sum of 0..199)^2.
	require.Equal(t, fmt.Sprint(200*19900*19900), shared.one(t).eval(t, `
k = np.arange(200.0)
int((np.outer(k, np.ones(200)) @ np.outer(k, np.ones(200))).sum())`))
}

func TestThirtyChildrenShareOneMemoryAndLeaveNothing(t *testing.T) {
	testenv.Slow(t)
	d := newDaemon(t)
	children := d.spawn(t, 30)
	for i, child := range children {
		require.Equal(t, strconv.Itoa(4950*i), child.eval(t, fmt.Sprintf("int(np.arange(100).sum()) * %d", i)))
	}
	files, err := filepath.Glob(d.dir + "/layers/*/memory")
	require.NoError(t, err)
	require.Len(t, files, 1)
	parent, err := os.Stat(files[0])
	require.NoError(t, err)
	var most int64
	for _, child := range children {
		maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", *child.Pid))
		require.NoError(t, err)
		require.True(t, slices.ContainsFunc(strings.Split(string(maps), "\n"), func(line string) bool {
			return strings.Contains(line, " rw-p ") && strings.Contains(line, fmt.Sprintf(" %d ", parent.Sys().(*syscall.Stat_t).Ino))
		}), "a VMM does not map the parent's file privately")
		used := host.ProcessMemory(*child.Pid).Proportional
		require.Positive(t, used)
		require.InEpsilon(t, used, child.refresh(t).MemoryPSSBytes, 0.25)
		most = max(most, used)
	}
	t.Logf("the largest PSS of 30 children is %.1f MiB", float64(most)/(1<<20))
	require.Less(t, most, int64(40<<20))

	require.Len(t, d.vmms(), 30)
	for _, child := range children {
		require.NoError(t, d.Kill(within(t), child.ID))
	}
	require.Empty(t, d.leftovers())
	listed, err := d.Sandboxes(within(t))
	require.NoError(t, err)
	require.Empty(t, listed)
}

func TestSpawnGivesAllOrNone(t *testing.T) {
	testenv.SlowInLab(t)
	// A VMM that starts for the first three children, and fails from then on.
	name := map[string]string{"qemu": "qemu-system-x86_64", "firecracker": "firecracker"}[testenv.Hypervisor()]
	variable := "FORKD_" + strings.ToUpper(testenv.Hypervisor())
	program, err := host.FindProgram(os.Getenv(variable), name)
	require.NoError(t, err)
	dir := t.TempDir()
	script := fmt.Sprintf(`#!/bin/sh
case $1 in --*version) exec '%[1]s' "$@";; esac
for turn in 1 2 3; do /bin/mkdir '%[2]s'/$turn 2>/dev/null && exec '%[1]s' "$@"; done
echo no more turns; exit 9
`, program, dir)
	require.NoError(t, os.WriteFile(dir+"/vmm", []byte(script), 0o700))
	d := newDaemon(t, variable+"="+dir+"/vmm")

	_, err = d.Spawn(within(t), api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{N: new(6)}})
	require.ErrorContains(t, err, "no more turns")
	require.DirExists(t, dir+"/3")
	require.Empty(t, d.leftovers())
	listed, err := d.Sandboxes(within(t))
	require.NoError(t, err)
	require.Empty(t, listed)
}

func TestSandboxSaysHowItIsIsolated(t *testing.T) {
	child, wanted := shared.one(t), "emulated"
	if host.CheckKVM() == nil {
		wanted = "kvm"
	}
	require.Equal(t, []string{"running", wanted, testenv.Hypervisor()}, []string{child.State, child.Isolation, child.Hypervisor})
	require.Equal(t, wanted == "emulated", strings.Contains(shared.log(), "not a security boundary"))
	t.Logf("hypervisor %s, isolation %s", child.Hypervisor, child.Isolation)
}

func TestCustomParentWithTwoProcessors(t *testing.T) {
	testenv.Slow(t)
	d, ctx := newDaemon(t), within(t)
	_, err := d.CreateSnapshot(ctx, api.SnapshotRequest{
		Tag: "two", VCPUs: new(2), MemoryMiB: new(int64(384)), DiskMiB: new(int64(256)),
		Env:  map[string]string{"PATH": "/opt/tools:/usr/bin", "FROM": "snapshot"},
		Run:  []string{"mkdir /opt/tools; printf '#!/bin/sh\\necho tool\\n' >/opt/tools/mine; chmod +x /opt/tools/mine"},
		Warm: "table = np.arange(1000)",
	})
	require.NoError(t, err)
	child := d.spawnFrom(t, "two", api.ChildOptions{})[0]

	t.Run("both CPUs run", func(t *testing.T) {
		require.Equal(t, "2", child.sh(t, "nproc"))
		require.Equal(t, "0\n1", child.sh(t, "for cpu in 0 1; do taskset -c $cpu cut -d' ' -f39 /proc/self/stat; done"))
	})
	t.Run("children have what the parent prepared", func(t *testing.T) {
		require.Equal(t, "(499500, 'snapshot')", child.eval(t, "import os; int(table.sum()), os.environ['FROM']"))
		require.Equal(t, "tool\n", child.execWith(t, api.ExecRequest{Args: []string{"mine"}}).Stdout)
	})
	t.Run("deleting the snapshot spares its child, and frees the space after it", func(t *testing.T) {
		require.NoError(t, d.DeleteSnapshot(ctx, "two", client.DeleteOptions{}))
		_, err := d.Spawn(ctx, api.SpawnRequest{SnapshotTag: "two"})
		require.ErrorIs(t, err, errdefs.NotFound)
		require.Equal(t, "tool", child.sh(t, "echo 3 >/proc/sys/vm/drop_caches; mine"))
		require.Len(t, entries(t, d.dir+"/layers"), 3)
		require.NoError(t, d.Kill(ctx, child.ID))
		require.Len(t, entries(t, d.dir+"/layers"), 1)
		require.Len(t, entries(t, d.dir+"/snapshots"), 1)
	})
}

func TestParentFromHostFilesWithoutPython(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	root := t.TempDir()
	require.NoError(t, os.Mkdir(root+"/tree", 0o755))
	program, err := os.ReadFile(testenv.Program("forkd-agent")) // any static program will do
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(root+"/tree/only", program, 0o755))
	mkfs, err := host.FindProgram("", "mkfs.ext4")
	require.NoError(t, err)
	require.NoError(t, exec.Command(mkfs, "-q", "-d", root+"/tree", root+"/root.ext4", "32M").Run())
	images, err := image.Open(prepared)
	require.NoError(t, err)
	kernel, err := images.Kernel()
	require.NoError(t, err)

	d := newDaemon(t)
	_, err = d.CreateSnapshot(within(t), api.SnapshotRequest{
		Tag: "bare", Kernel: images.Path(kernel.BzImage), RootFS: root + "/root.ext4", RW: true, Tap: "tap0", BootWaitSecs: new(10),
	})
	require.NoError(t, err)
	child := d.spawnFrom(t, "bare", api.ChildOptions{})[0]
	require.Contains(t, child.execWith(t, api.ExecRequest{Args: []string{"/only"}}).Stderr, "runs only as a forkd guest's init")
	require.Contains(t, text(child.tryEval(t, "1").Error), "needs Python")
}

func entries(t testing.TB, dir string) []os.DirEntry {
	t.Helper()
	found, err := os.ReadDir(dir)
	require.NoError(t, err)
	return found
}

func TestNoTimerKeepsWakingAnIdleQEMU(t *testing.T) {
	if testenv.Hypervisor() != "qemu" {
		t.Skip("it is about QEMU's devices")
	}
	pid := *shared.one(t).refresh(t).Pid
	wakes := func() (count int) {
		_, rest, _ := strings.Cut(procText(t, pid, "status"), "\nvoluntary_ctxt_switches:")
		_, err := fmt.Sscan(rest, &count)
		require.NoError(t, err)
		return count
	}
	eventually(t, "it wakes less often than the PIT ticks", func() bool {
		before := wakes()
		time.Sleep(time.Second)
		return wakes()-before < 18
	})
}
