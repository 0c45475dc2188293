package e2e

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image/oci/ocitest"
)

// buildApp makes "app", whose recipe has two stages besides that of the default snapshot.
func (d *daemon) buildApp(t testing.TB) {
	for _, request := range []api.SnapshotRequest{
		{Tag: "warmed", From: "python", User: "user", Warm: "first = 20; import random; random.seed(0)"},
		{
			Tag: "app", From: "warmed", Workdir: "/srv/app", Env: map[string]string{"WORD": "served"}, Warm: "answer = first + 22",
			Start: `test ! -e broken || exit 3; test ! -e slow || sleep 9000; echo $WORD >/dev/shm/word; exec sleep infinity`, Ready: "test -s /dev/shm/word",
		},
	} {
		require.NoError(t, failure(d.CreateSnapshot(within(t), request)))
	}
}

func (b box) requireApp(t testing.TB) {
	t.Helper()
	require.Equal(t, "(42, '/srv/app', True)", b.eval(t, "import os; answer, os.getcwd(), os.getuid() > 0"))
	require.Equal(t, "served 1", b.sh(t, "echo $(cat /dev/shm/word; grep -lx sleep /proc/[0-9]*/comm | wc -l)"))
}

func TestEveryBootRunsTheRecipe(t *testing.T) {
	testenv.NotInLab(t)
	d := newDaemon(t)
	d.buildApp(t)
	b := d.childOf(t, "app")
	t.Run("a restart, also after a branch", func(t *testing.T) {
		b.branch(t)
		require.Empty(t, b.do(t, d.Restart).Warning)
		b.requireApp(t)
	})
	t.Run("a cold spawn", func(t *testing.T) {
		cold := d.boot(t, "app")
		cold.requireApp(t)
		require.Equal(t, "False", cold.eval(t, "random.random() == random.Random(0).random()"))
	})
	t.Run("a build with another size", func(t *testing.T) {
		require.NoError(t, failure(d.CreateSnapshot(within(t), api.SnapshotRequest{Tag: "smaller", From: "app", MemoryMiB: new(int64(384))})))
		d.childOf(t, "smaller").requireApp(t)
	})
	t.Run("a recipe that fails leaves the files in reach", func(t *testing.T) {
		b.sh(t, "echo why >broken")
		require.Contains(t, b.do(t, d.Restart).Warning, "the server in start failed with status 3")
		require.Equal(t, "why", b.sh(t, "cat broken"))
	})
	t.Run("a kill does not wait for a server that never gets ready", func(t *testing.T) {
		b.sh(t, "mv broken slow")
		vms, restarted := len(d.vmms()), make(chan error)
		go func() { restarted <- failure(d.Restart(within(t), b.ID)) }()
		eventually(t, "it is booting", func() bool { return len(d.vmms()) > vms })
		b.kill(t)
		require.ErrorContains(t, <-restarted, "being killed")
	})
}

func TestBuiltSnapshotIsRemadeOnceForAnotherHost(t *testing.T) {
	testenv.SlowInLab(t)
	testenv.WithoutRaceDetector(t)
	d := newDaemon(t)
	d.buildApp(t)
	founder := d.childOf(t, "app")
	require.NoError(t, failure(d.CreateSnapshot(within(t), api.SnapshotRequest{Tag: "on-a-branch", From: founder.branch(t)})))
	founder.kill(t)
	d.changeCPU(t)
	before := d.listed(t, "app")
	require.True(t, before.Stale && before.Bootable)

	var spawns errgroup.Group
	for range 3 {
		spawns.Go(func() error { return failure(d.Spawn(within(t), api.SpawnRequest{SnapshotTag: "app"})) })
	}
	require.NoError(t, spawns.Wait())
	d.childOf(t, "app").requireApp(t)
	var log strings.Builder
	require.NoError(t, failure(d.FollowBuild(within(t), "app", &log)))
	require.Contains(t, log.String(), "remade app")
	before.Stale = false
	require.Equal(t, before, d.listed(t, "app"))

	t.Run("it lasts, and fills the pool", func(t *testing.T) {
		require.NoError(t, d.finish())
		require.NoError(t, d.serve())
		require.NoError(t, failure(d.SetPoolSize(within(t), "app", 1)))
		eventually(t, "the pool is full", func() bool { pools, _ := d.Pools(within(t)); return pools[0].Ready == 1 })
		require.True(t, d.childOf(t, "app").Pooled)
		require.Equal(t, 1, strings.Count(d.log(), "remaking a snapshot"))
	})
	t.Run("memory that came from a branch is not made up", func(t *testing.T) {
		err := failure(d.Spawn(within(t), api.SpawnRequest{SnapshotTag: "on-a-branch"}))
		require.ErrorIs(t, err, errdefs.Conflict)
		require.ErrorContains(t, err, "Another CPU")
	})
	t.Run("an unpack remakes it too", func(t *testing.T) {
		testenv.Slow(t)
		other := newDir(t)
		require.NoError(t, os.RemoveAll(other.dir))
		require.NoError(t, other.serve())
		pack, err := d.Pack(within(t), "app")
		require.NoError(t, err)
		defer pack.Close()
		unpacked, err := other.Unpack(within(t), pack, client.UnpackOptions{})
		require.NoError(t, err)
		require.Equal(t, []any{true, false, ""}, []any{unpacked.Bootable, unpacked.Stale, unpacked.Warning})
		other.childOf(t, "app").requireApp(t)
	})
	t.Run("its space returns with the tag", func(t *testing.T) {
		require.NoError(t, d.finish())
		require.NoError(t, d.serve())
		for _, tag := range d.tags(t) {
			require.NoError(t, d.DeleteSnapshot(within(t), tag, client.DeleteOptions{Force: true}))
		}
		eventually(t, "no layer is left", func() bool { return len(entries(t, d.dir+"/layers")) == 0 })
	})
}

func TestARemakeDoesNotLockATenantOut(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	d := newTenantDaemon(t)
	created, err := d.CreateTenant(within(t), api.TenantRequest{Name: "small", Quota: api.Quota{MaxDiskMiB: new(int64(48))}})
	require.NoError(t, err)
	require.NoError(t, failure(d.as(t, created.Token).CreateSnapshot(within(t), api.SnapshotRequest{Tag: "mine", From: "python", Warm: "kept = 1"})))
	d.changeCPU(t)
	for range 2 {
		require.Equal(t, "1", d.as(t, created.Token).childOf(t, "mine").eval(t, "kept"))
		d.signal(t, syscall.SIGTERM)
		require.NoError(t, d.serve())
	}
}

func TestPullRemakesASnapshotOfAnotherHost(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	d := newDaemon(t)
	d.changeCPU(t)
	url := "oci://" + ocitest.NewRegistry(t).Host + "/team/python:v1"
	require.NoError(t, failure(d.Push(within(t), "python", api.PushRequest{URL: url, Access: registryAccess}, nil)))
	other := newEmptyDaemon(t)
	require.NoError(t, failure(other.Pull(within(t), api.PullRequest{URL: url, Access: registryAccess}, nil)))
	require.False(t, other.listed(t, "python").Stale)
	require.Equal(t, "3", other.one(t).eval(t, "int(np.arange(3).sum())"))
}
