package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image/oci/ocitest"
)

var patientSpawn = api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{WaitSecs: new(3600.0)}}

func (d *daemon) awaitQueued(t testing.TB, count int) {
	t.Helper()
	eventually(t, "the calls are queued", func() bool { return d.usage(t).Queued == count })
}

func quotasHold(t *testing.T, d *daemon) {
	ctx, user := within(t), d.newTenant(t, "modest", api.Quota{MaxSandboxes: new(2)})
	pair := user.spawn(t, 2)
	source, sleeper := pair[0], pair[1]
	sleeper.do(t, user.Pause)

	// Spawns, forks and a wake-up race for the one place that the pause has freed.
	var racing sync.WaitGroup
	outcomes := make([]error, 9)
	for i := range outcomes {
		racing.Go(func() {
			switch {
			case i == 0:
				_, outcomes[i] = user.Ping(ctx, sleeper.ID)
			case i%2 == 0:
				_, outcomes[i] = user.Fork(ctx, source.ID, api.ChildOptions{})
			default:
				_, outcomes[i] = user.Spawn(ctx, api.SpawnRequest{SnapshotTag: "python"})
			}
		})
	}
	racing.Wait()
	require.Equal(t, []error{nil}, slices.DeleteFunc(outcomes, func(err error) bool { return errors.Is(err, errdefs.OverQuota) }))
	require.Len(t, d.vmms(), 2)
	response, reply := user.request(t, user.token(), "POST /v1/sandboxes", strings.NewReader(`{"snapshot_tag":"python","wait_secs":0.01}`))
	require.Equal(t, []any{429, "1"}, []any{response.StatusCode, response.Header.Get("Retry-After")})
	require.Contains(t, reply, "after waiting 10ms (wait_secs): tenant modest has 2 running sandboxes")
	_, err := user.Rollback(ctx, source.ID, "python")
	require.NoError(t, err, "a rollback keeps its place")

	source.do(t, user.Pause)
	for cause, quota := range map[string]api.Quota{"max_memory_mib is 1000": {MaxMemoryMiB: new(int64(1000))}, "max_cpu is 1.5": {MaxCPU: new(1.5)}} {
		_, err := d.UpdateTenant(ctx, "modest", api.TenantPatch{Quota: quota, Unlimited: []string{"max_sandboxes", "max_memory_mib", "max_cpu"}})
		require.NoError(t, err)
		user.requireRefusals(t, []refusal{{"POST /v1/sandboxes/" + source.ID + "/resume", ``, 429, cause}})
	}

	// A wake-up that waits can be killed, and another goes ahead when there is room.
	woken := make(chan error)
	wake := func(id string) {
		_, err := user.ResumeWith(ctx, id, api.ResumeRequest{WaitSecs: patientSpawn.WaitSecs})
		woken <- err
	}
	go wake(source.ID)
	user.awaitQueued(t, 1)
	source.kill(t)
	require.ErrorIs(t, <-woken, errdefs.NotFound)
	_, err = d.UpdateTenant(ctx, "modest", api.TenantPatch{Quota: api.Quota{MaxSandboxes: new(1)}})
	require.NoError(t, err)
	go func() {
		_, err := user.Spawn(ctx, patientSpawn)
		woken <- err
	}()
	user.awaitQueued(t, 1)
	all, err := user.Sandboxes(ctx)
	require.NoError(t, err)
	for _, left := range all {
		require.NoError(t, user.Kill(ctx, left.ID))
	}
	require.NoError(t, <-woken)
	usage := user.usage(t)
	require.Equal(t, api.Usage{Sandboxes: 1, MemoryMiB: 512, CPU: 1, DiskBytes: usage.DiskBytes}, usage)
}

func diskQuotaHolds(t *testing.T, d *daemon) {
	ctx, user := within(t), d.newTenant(t, "hoarder", api.Quota{MaxDiskMiB: new(int64(8))})
	_, err := user.Upload(ctx, bytes.NewReader(ocitest.Tar(t, ocitest.File("big", strings.Repeat("x", 9<<20)))))
	require.ErrorIs(t, err, errdefs.OverQuota)
	pack, err := user.Pack(ctx, "python")
	require.NoError(t, err)
	defer pack.Close()
	_, err = user.Unpack(ctx, pack, client.UnpackOptions{Tag: "copy"})
	require.ErrorContains(t, err, "max_disk_mib is 8")
	require.Zero(t, user.usage(t).DiskBytes)

	b := user.one(t)
	b.eval(t, "filler = np.ones(16 << 17)")
	user.requireRefusals(t, []refusal{{"POST /v1/sandboxes/" + b.ID + "/branch", ``, 429, "max_disk_mib is 8"}})
	require.Equal(t, []string{"python"}, user.tagList(t))

	_, err = user.StartProcess(ctx, b.ID, api.ProcessRequest{Args: shell("while :; do yes | head -c 2M >>/big; sync; done")})
	require.NoError(t, err)
	eventually(t, "it is paused", func() bool { return strings.Contains(text(b.refresh(t).Reason), "max_disk_mib") })
	user.requireRefusals(t, []refusal{
		{"POST /v1/sandboxes/" + b.ID + "/ping", ``, 429, "max_disk_mib"},
		{"POST /v1/sandboxes", `{"snapshot_tag":"python"}`, 429, "max_disk_mib"},
	})
	b.kill(t)
	require.Zero(t, user.usage(t).DiskBytes)
}

// roomForTwo holds whatever the two take of their own, up to 199 MiB.
var roomForTwo = []string{"FORKD_LIMITS_MEMORY_BYTES=599MiB", "FORKD_LIMITS_CHILD_RESERVE_BYTES=200MiB"}

func TestFloodLeavesAnotherTenantItsTurn(t *testing.T) {
	testenv.NotInLab(t)
	const flood = 200
	ctx, d := within(t), newTenantDaemon(t, roomForTwo...)
	flooder, other := d.newTenant(t, "flooder", api.Quota{}), d.newTenant(t, "other", api.Quota{})
	type grant struct {
		to       *daemon
		children []api.Sandbox
		err      error
	}
	grants := make(chan grant, flood+1)
	spawn := func(user *daemon) {
		children, err := user.Spawn(ctx, patientSpawn)
		grants <- grant{user, children, err}
	}
	next := func(user *daemon) box {
		granted := <-grants
		require.Same(t, user, granted.to)
		return user.own(t, granted.children, granted.err)[0]
	}
	for range flood {
		go spawn(flooder)
	}
	first, _ := next(flooder), next(flooder)
	flooder.awaitQueued(t, flood-2)
	response, reply := other.request(t, other.token(), "POST /v1/sandboxes", strings.NewReader(`{"snapshot_tag":"python"}`))
	require.Equal(t, []any{503, "1"}, []any{response.StatusCode, response.Header.Get("Retry-After")}, reply)
	capacity, err := other.Capacity(ctx)
	require.NoError(t, err)
	require.Zero(t, *capacity.Host.FreeSandboxes)

	go spawn(other)
	other.awaitQueued(t, 1)
	first.kill(t)
	served := next(other)
	require.Equal(t, "2", served.eval(t, "1 + 1"))
	require.Equal(t, flood-2, flooder.usage(t).Queued, "it has passed all those")
	served.kill(t)
	next(flooder)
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

// FORKD_TEST_ROLLOUTS=1600 makes this the figure in docs/performance.md.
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
