package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/cgroups/v3"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// groupsOf finds the cgroups that forkd has put a VMM in, by the kernel's word.
func groupsOf(t testing.TB, b box) (directories []string) {
	listed, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", *b.refresh(t).Pid))
	require.NoError(t, err)
	for line := range strings.Lines(string(listed)) {
		if fields := strings.SplitN(strings.TrimSpace(line), ":", 3); strings.Contains(fields[2], "forkd-vm-") {
			directories = append(directories, filepath.Join("/sys/fs/cgroup", fields[1], fields[2]))
		}
	}
	require.NotEmpty(t, directories)
	return directories
}

// counter reads a line of whichever of the groups has the file.
func counter(t testing.TB, directories []string, file, name string) (count int) {
	for _, directory := range directories {
		text, _ := os.ReadFile(filepath.Join(directory, file))
		if _, rest, found := strings.Cut("\n"+string(text), "\n"+name+" "); found {
			_, err := fmt.Sscan(rest, &count)
			require.NoError(t, err)
		}
	}
	return count
}

func requireLimitsRefused(t testing.TB, d *daemon) {
	_, err := d.Spawn(within(t), api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{MemoryLimitMiB: new(int64(96))}})
	require.ErrorIs(t, err, errdefs.Unsupported)
	require.ErrorContains(t, err, "Delegate=yes")
}

// delegate makes a cgroup v2 as a service manager would. It is for the lab.
func delegate(t testing.TB) string {
	const root = "/sys/fs/cgroup"
	require.NoError(t, os.WriteFile(root+"/cgroup.subtree_control", []byte("+cpu +memory +pids"), 0))
	group, err := os.MkdirTemp(root, "service-")
	require.NoError(t, err)
	return group
}

// newLimitingDaemon also reports whether the daemon can enforce limits here.
func newLimitingDaemon(t testing.TB, env ...string) (d *daemon, canLimit bool) {
	if d = newDir(t, env...); testenv.InLab() {
		d.cgroup = delegate(t)
		defer func() { d.cgroup += "/forkd-daemon" }()
	}
	require.NoError(t, d.serve())
	return d, testenv.InLab() || (cgroups.Mode() != cgroups.Unified && os.Getuid() == 0)
}

func TestLimits(t *testing.T) {
	testenv.SlowInLab(t)
	d := newDir(t)
	unified := cgroups.Mode() == cgroups.Unified
	if unified && testenv.InLab() {
		require.NoError(t, d.serve())
		requireLimitsRefused(t, d) // it shares its group with this test
		d.signal(t, syscall.SIGTERM)
		d.cgroup = delegate(t)
	}
	require.NoError(t, d.serve())
	if d.cgroup == "" && (unified || os.Getuid() != 0) {
		requireLimitsRefused(t, d)
		t.Skip("the daemon has no cgroup of its own here")
	}
	children := d.spawnFrom(t, "python", api.ChildOptions{N: new(2), MemoryLimitMiB: new(int64(96))})
	greedy, sibling := children[0], children[1]
	sibling.eval(t, "kept = 1")
	groups := groupsOf(t, greedy)
	require.Less(t, counter(t, groups, "memory.stat", "cache")+counter(t, groups, "memory.stat", "file"), 32<<20, "it is not charged for the parent's memory")

	d.signal(t, syscall.SIGKILL)
	if d.cgroup != "" {
		d.cgroup += "/forkd-daemon"
	}
	require.NoError(t, d.serve())
	_, err := d.Eval(within(t), greedy.ID, api.EvalRequest{Code: "np.ones(256 << 17).sum()", TimeoutSecs: new(0.0)})
	require.ErrorContains(t, err, "memory_limit_mib is 96")
	require.Equal(t, "failed", greedy.refresh(t).State)
	require.Contains(t, text(greedy.refresh(t).Reason), "memory_limit_mib is 96")

	sibling.do(t, d.Pause)
	require.Equal(t, "1", sibling.eval(t, "kept"))
	if testenv.All() {
		sibling.branchWith(t, api.BranchRequest{Mode: api.ModeFull}) // which writes more than the limit
	}
	forked, err := d.Fork(within(t), sibling.ID, api.ChildOptions{CPULimit: new(0.25)})
	slow := d.own(t, forked, err)[0]
	require.Equal(t, [2]any{int64(96), 0.25}, [2]any{*slow.MemoryLimitMiB, *slow.CPULimit})
	slowGroups := groupsOf(t, slow)
	_, err = d.StartProcess(within(t), slow.ID, api.ProcessRequest{Code: new("while True: pass")})
	require.NoError(t, err)
	before := counter(t, slowGroups, "cpu.stat", "nr_throttled")
	eventually(t, "it is throttled", func() bool { return counter(t, slowGroups, "cpu.stat", "nr_throttled") > before+2 })

	groups = append(append(groups, slowGroups...), groupsOf(t, sibling)...)
	sibling.kill(t)
	slow.kill(t)
	d.ok(t, "stop")
	for _, directory := range groups {
		require.NoDirExists(t, directory)
	}
}

func TestACgroupGoesToTheNextVMOnlyIfItIsAsGoodAsNew(t *testing.T) {
	testenv.SlowInLab(t)
	d, canLimit := newLimitingDaemon(t, "FORKD_NETWORK=auto")
	if !canLimit {
		t.Skip("the daemon has no cgroup of its own here")
	}
	limited := func(mebibytes int64) (box, []string) {
		b := d.spawnFrom(t, "python", api.ChildOptions{MemoryLimitMiB: &mebibytes})[0]
		return b, groupsOf(t, b)
	}
	spares := func() []string {
		found, _ := filepath.Glob(d.dir + "/*/.spare*")
		inPlugins, _ := filepath.Glob(d.dir + "/run/*/.spare*")
		return append(found, inPlugins...)
	}
	d.one(t).kill(t) // so that no group is charged for reading the VMM's program
	first, groups := limited(96)
	first.sh(t, "echo private >/srv/file; sync")
	first.kill(t)
	other, otherGroups := limited(128)
	require.NotEqual(t, groups, otherGroups)
	other.kill(t)

	second, again := limited(96)
	require.Equal(t, groups, again)
	require.NotZero(t, second.try(t, "cat /srv/file").ExitCode)
	_, err := d.Eval(within(t), second.ID, api.EvalRequest{Code: "np.ones(256 << 17).sum()", TimeoutSecs: new(0.0)})
	require.ErrorContains(t, err, "memory_limit_mib is 96")
	second.kill(t)
	third, fresh := limited(96)
	require.NotEqual(t, groups, fresh)
	third.kill(t)

	require.NotEmpty(t, spares())
	d.signal(t, syscall.SIGKILL)
	require.NoError(t, d.serve())
	d.ok(t, "stop")
	require.Empty(t, spares())
	for _, directory := range slices.Concat(groups, otherGroups, fresh) {
		require.NoDirExists(t, directory)
	}
}

// The view of a fork's memory is new, so none of it is in the page cache by chance.
func TestALimitIsNotChargedForAForksSharedPages(t *testing.T) {
	testenv.Slow(t)
	d := newDir(t, "FORKD_PATCH_BYTES=0")
	if testenv.InLab() {
		d.cgroup = delegate(t)
	} else if cgroups.Mode() == cgroups.Unified || os.Getuid() != 0 {
		t.Skip("the daemon has no cgroup of its own here")
	}
	require.NoError(t, d.serve())
	source := d.one(t)
	source.eval(t, "table = np.ones(32 << 17)")
	forked, err := d.Fork(within(t), source.ID, api.ChildOptions{MemoryLimitMiB: new(int64(96))})
	child := d.own(t, forked, err)[0]
	require.Equal(t, "4194304", child.eval(t, "int(table.sum())"))
	groups := groupsOf(t, child)
	require.Less(t, counter(t, groups, "memory.stat", "cache")+counter(t, groups, "memory.stat", "file"), 16<<20)
	require.Contains(t, settingsOf(groups, "pids.max"), "512")
}

func settingsOf(directories []string, file string) (values []string) {
	for _, directory := range directories {
		text, _ := os.ReadFile(filepath.Join(directory, file))
		values = append(values, strings.TrimSpace(string(text)))
	}
	return values
}
