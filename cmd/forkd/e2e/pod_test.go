package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/testenv"
)

// No kubelet runs here. The test does what one does to a container that hangs: it kills all in its cgroup.
func TestSandboxesOutlastThePodsCgroup(t *testing.T) {
	if !testenv.InLab() {
		t.Skip("it changes the host's cgroups, so it runs in the lab")
	}
	testenv.Slow(t)
	d := newDir(t, "FORKD_CGROUP_PARENT=/outside-the-pod")
	d.cgroup = delegate(t)
	require.NoError(t, d.serve())
	limited := api.ChildOptions{MemoryLimitMiB: new(int64(1024))}
	boxes := []box{d.one(t), d.spawnFrom(t, "python", limited)[0]}
	for _, b := range boxes {
		b.eval(t, "kept = 7")
	}
	require.Equal(t, fmt.Sprint(d.process.Process.Pid), fsutil.Text(filepath.Join(d.cgroup, "cgroup.procs")))

	plugins := d.plugins()
	require.NoError(t, d.process.Process.Signal(syscall.SIGSTOP))
	require.NoError(t, os.WriteFile(filepath.Join(d.cgroup, "cgroup.kill"), []byte("1"), 0))
	<-d.exited
	eventually(t, "the plugins have ended", func() bool { return !slices.ContainsFunc(plugins, isAlive) })
	require.NoError(t, os.Remove(d.cgroup))
	d.cgroup = delegate(t)
	require.NoError(t, d.serve())
	for _, b := range boxes {
		require.Equal(t, "7", b.eval(t, "kept"))
	}
	require.Contains(t, groupsOf(t, d.spawnFrom(t, "python", limited)[0])[0], "/outside-the-pod/")
}
