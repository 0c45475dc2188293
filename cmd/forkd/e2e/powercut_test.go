package e2e

import (
	"context"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/testenv"
)

const labToken = "the-token-of-the-daemon-in-the-lab"

// labDaemon prepares the data directory at the first boot, and verifies it at each later one.
const labDaemon = `set -e
if [ -e "$FORKD_DATA_DIR" ]; then
	forkd doctor --verify
else
	mkdir "$FORKD_DATA_DIR" && cd "$FORKD_DATA_DIR"
	cp -rs "$FORKD_TEST_ASSETS/assets" "$FORKD_TEST_ASSETS/blobs" .
	echo ` + labToken + ` >token
	sync
	forkd setup
fi
exec forkd serve`

// poweredLab runs a daemon on Firecracker, with its data directory on a disk that outlives the lab.
type poweredLab struct {
	*client.Client
	dir, address string
	cut          func()
}

func newPoweredLab(t *testing.T) *poweredLab {
	firecracker, err := host.FindProgram(os.Getenv("FORKD_FIRECRACKER"), "firecracker")
	if err != nil {
		t.Skip("!!! SKIPPING THE POWER CUT: no firecracker on PATH, and FORKD_FIRECRACKER is not set !!!")
	}
	free, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, free.Close())
	lab := &poweredLab{dir: t.TempDir(), address: free.Addr().String()}
	require.NoError(t, os.Mkdir(lab.dir+"/bin", 0o755))
	require.NoError(t, exec.Command("cp", testenv.Program("forkd"), testenv.Program("forkd-agent"), lab.dir+"/bin").Run())
	require.NoError(t, exec.Command("cp", firecracker, lab.dir+"/bin/firecracker").Run())
	lab.Client, err = client.New("http://"+lab.address, labToken)
	require.NoError(t, err)
	return lab
}

func (lab *poweredLab) boot(t *testing.T) {
	log, err := os.Create(filepath.Join(lab.dir, "log"))
	require.NoError(t, err)
	defer log.Close()
	bin := lab.dir + "/bin"
	cmd := exec.Command(testenv.Program("forkd-lab"), "--data-dir", testenv.Assets(), "--share", bin, "--share", testenv.Assets(),
		"--disk", lab.dir+"/disk", "--publish", lab.address, "--", "sh", "-c", labDaemon)
	cmd.Env = append(os.Environ(), "PATH="+bin+":"+os.Getenv("PATH"), "FORKD_FIRECRACKER="+bin+"/firecracker", "FORKD_HYPERVISOR=firecracker",
		"FORKD_NETWORK=none", "FORKD_DATA_DIR=/mnt/disk/data", "FORKD_LISTEN="+lab.address)
	cmd.Stdout, cmd.Stderr = log, log
	require.NoError(t, cmd.Start())
	ended := make(chan struct{})
	go func() { _ = cmd.Wait(); close(ended) }()
	lab.cut = func() { _ = cmd.Process.Signal(syscall.SIGTERM); <-ended }
	t.Cleanup(lab.cut)
	said := func() string { text, _ := os.ReadFile(log.Name()); return string(text) }
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(said())
		}
	})
	for !strings.Contains(said(), "listening") {
		select {
		case <-ended:
			t.Fatal("the lab has ended")
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// TestPowerCutDuringBranches cuts the power at the moment that a branch is acknowledged, while another is under way.
func TestPowerCutDuringBranches(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	lab := newPoweredLab(t)
	lab.boot(t)
	keeper, first, second := newActor(lab.Client, "keeper"), newActor(lab.Client, "first"), newActor(lab.Client, "second")
	do := func(a *actor, m move) string {
		require.NoError(t, a.must(m))
		return m.touches
	}
	asleep := do(keeper, keeper.spawn(""))
	do(keeper, keeper.write(asleep))
	names := map[*actor]string{first: do(first, first.spawn("")), second: do(second, second.spawn(""))}

	for round := 0; round == 0 || (isSoak() && round < 3); round++ {
		do(keeper, keeper.write(asleep))
		for a, name := range names {
			do(a, a.write(name))
		}
		do(keeper, keeper.pause(asleep))
		var untouched []api.Sandbox
		if round == 0 { // nothing of its disk has been flushed
			var err error
			untouched, err = lab.Spawn(within(t), api.SpawnRequest{SnapshotTag: "python"})
			require.NoError(t, err)
		}
		moves, refusals := [2]move{first.branch(names[first]), second.branch(names[second])}, [2]error{}
		var branching errgroup.Group
		for i, m := range moves {
			branching.Go(func() error {
				time.Sleep(time.Duration(i*(1+round)) * 300 * time.Millisecond)
				refusals[i] = m.try()
				lab.cut()
				return nil
			})
		}
		require.NoError(t, branching.Wait())
		t.Log("the branches' errors:", refusals)
		require.True(t, refusals[0] == nil || refusals[1] == nil)

		lab.boot(t)
		sandboxes, err := lab.Sandboxes(within(t))
		require.NoError(t, err)
		require.Len(t, sandboxes, 3+len(untouched))
		for _, sandbox := range sandboxes {
			if sandbox.ID == keeper.ids[asleep] {
				require.Equal(t, "paused", sandbox.State)
				continue
			}
			require.Equal(t, "failed", sandbox.State)
			require.Contains(t, text(sandbox.Reason), "the host was restarted")
			require.NoError(t, failure(lab.Restart(within(t), sandbox.ID)))
		}
		for _, sandbox := range untouched {
			require.NoError(t, lab.Kill(within(t), sandbox.ID))
		}
		do(keeper, keeper.resume(asleep))
		for i, a := range []*actor{first, second} {
			requireRecall(within(t), t, a, names[a])
			require.NoError(t, a.settle(moves[i], refusals[i]))
			for _, tag := range sortedNames(a.snapshots) {
				do(a, a.kill(do(a, a.spawn(tag))))
			}
		}
	}
}

// requireRecall gives a sandbox that was restarted its memory's history back, from its disk.
func requireRecall(ctx context.Context, t *testing.T, a *actor, name string) {
	result, err := a.Eval(ctx, a.ids[name], api.EvalRequest{Code: "history = open('/srv/history').read()", TimeoutSecs: new(0.0)})
	require.NoError(t, err)
	require.Empty(t, text(result.Error))
}
