package e2e

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
)

var patientSpawn = api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{WaitSecs: new(3600.0)}}

func diskQuotaHolds(t *testing.T, d *daemon) {
	ctx, user := within(t), d.newTenant(t, "hoarder", api.Quota{MaxDiskMiB: new(int64(8))})
	b := user.one(t)
	b.eval(t, "filler = np.ones(16 << 17)")
	user.requireRefusals(t, []refusal{{"POST /v1/sandboxes/" + b.ID + "/branch", ``, 429, "max_disk_mib is 8"}})
	require.Equal(t, []string{"python"}, user.tagList(t))

	_, err := user.StartProcess(ctx, b.ID, api.ProcessRequest{Args: shell("while :; do yes | head -c 2M >>/big; sync; done")})
	require.NoError(t, err)
	eventually(t, "it is paused", func() bool { return strings.Contains(text(b.refresh(t).Reason), "max_disk_mib") })
	user.requireRefusals(t, []refusal{
		{"POST /v1/sandboxes/" + b.ID + "/ping", ``, 429, "max_disk_mib"},
		{"POST /v1/sandboxes", `{"snapshot_tag":"python"}`, 429, "max_disk_mib"},
	})
	b.kill(t)
	require.Zero(t, user.usage(t).DiskBytes)
}

func TestAdmissionKeepsWithinTheDaemonsCgroup(t *testing.T) {
	if !testenv.InLab() {
		t.Skip("it changes the machine's cgroups")
	}
	testenv.Slow(t)
	d := newDir(t)
	d.cgroup = delegate(t)
	require.NoError(t, os.WriteFile(d.cgroup+"/memory.max", []byte("600M"), 0))
	require.NoError(t, d.serve())
	capacity, err := d.Capacity(within(t))
	require.NoError(t, err)
	require.Less(t, capacity.Host.FreeMemoryMiB, int64(600-128))
	d.requireRefusals(t, []refusal{{"POST /v1/sandboxes", fmt.Sprintf(`{"snapshot_tag":"python","n":%d}`, 600/32), 503, "the host is full"}})
	d.one(t)
}

// FORKD_TEST_ROLLOUTS=1600 makes this a test of load.
func TestRolloutsSubmittedAtOnceAllRun(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	count, err := strconv.Atoi(os.Getenv("FORKD_TEST_ROLLOUTS"))
	if err != nil {
		count = 24
	}
	d, began := newDaemon(t, "FORKD_LIMITS_MEMORY_BYTES=600MiB"), time.Now()
	var rollouts errgroup.Group
	var running, most atomic.Int64
	for i := range count {
		rollouts.Go(func() error {
			children, err := d.Spawn(t.Context(), patientSpawn)
			if err != nil {
				return err
			}
			most.Store(max(most.Load(), running.Add(1)))
			result, err := d.Eval(t.Context(), children[0].ID, api.EvalRequest{Code: strconv.Itoa(i) + " * 2", TimeoutSecs: new(0.0)})
			if running.Add(-1); err == nil && text(result.Result) != strconv.Itoa(2*i) {
				err = errors.New("a rollout has a wrong result")
			}
			return errors.Join(err, d.Kill(t.Context(), children[0].ID))
		})
	}
	require.NoError(t, rollouts.Wait())
	require.LessOrEqual(t, most.Load(), int64(600/32))
	require.Equal(t, api.Usage{}, d.usage(t))
	t.Logf("%d rollouts in %s, at most %d at a time", count, time.Since(began), most.Load())
}
