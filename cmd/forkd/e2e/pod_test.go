package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/configs/kubernetes"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/config/datadir"
)

// No kubelet runs here. The test does what one does to a container: a signal, and then the end of its cgroup.
func TestSandboxesOutlastThePodsCgroup(t *testing.T) {
	if !testenv.InLab() {
		t.Skip("it changes the host's cgroups, so it runs in the lab")
	}
	testenv.Slow(t)
	const pod = "/sys/fs/cgroup/pod"
	script, err := kubernetes.Files.ReadFile("leave-pod")
	require.NoError(t, err)
	d := newDir(t)
	runPod := func(use func()) {
		require.NoError(t, os.Mkdir(pod, 0o755))
		group, err := os.Open(pod)
		require.NoError(t, err)
		defer group.Close()
		cmd := exec.Command("sh", "-c", string(script), "leave-pod", testenv.Program("forkd"), "serve")
		cmd.Env, cmd.SysProcAttr = d.command().Env, &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(group.Fd())}
		require.NoError(t, cmd.Start())
		eventually(t, "it serves", func() bool {
			address, err := datadir.ReadAddress(d.dir)
			d.Client, _ = client.New(address.URL, d.token())
			return err == nil && address.Pid == cmd.Process.Pid
		})
		use()
		require.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
		require.NoError(t, cmd.Wait())
		require.NoError(t, os.WriteFile(filepath.Join(pod, "cgroup.kill"), []byte("1"), 0))
		require.NoError(t, os.Remove(pod))
	}
	var b box
	limited := api.ChildOptions{MemoryLimitMiB: new(int64(1024))}
	runPod(func() {
		b = d.spawnFrom(t, "python", limited)[0]
		b.eval(t, "kept = 7")
	})
	runPod(func() {
		require.Equal(t, "7", b.eval(t, "kept"))
		b.kill(t)
		d.spawnFrom(t, "python", limited)[0].kill(t)
	})
}
