package integration

import (
	"bytes"
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
)

// buildApp makes "app", whose recipe has two stages. Its server fails beside a file "broken", and is never ready beside "slow".
func buildApp(t *testing.T, d *daemon) {
	for _, request := range []api.SnapshotRequest{
		{Tag: "warmed", From: base, User: "user", Warm: "first = 20"},
		{
			Tag: "app", From: "warmed", Workdir: "/srv/app", Env: map[string]string{"WORD": "served"}, Warm: "answer = first + 22",
			Start: "test -e broken && exit 3; echo-server 7", Ready: "test -e broken || test -e slow || exit 0; false",
		},
	} {
		require.NoError(t, failure(d.CreateSnapshot(t.Context(), request)))
	}
}

func requireApp(t *testing.T, b box) {
	t.Helper()
	require.Equal(t, []any{"42", "user\n/srv/app\nserved", 1}, []any{b.Eval("answer"), b.Sh("whoami; pwd; echo $WORD"), b.VM().Jobs()})
}

// onAnotherCPU leaves a daemon with no memory that it can restore.
func onAnotherCPU(d *daemon) { d.Hypervisor.Cpu = "Another CPU" }

func changeCPU(d *daemon) {
	d.Shutdown()
	onAnotherCPU(d)
	d.StartDaemon()
}

func summaryOf(t *testing.T, d *daemon, tag string) api.Snapshot {
	t.Helper()
	snapshots, err := d.Snapshots(t.Context())
	require.NoError(t, err)
	for _, snapshot := range snapshots {
		if snapshot.Tag == tag {
			return snapshot
		}
	}
	require.Fail(t, "no snapshot is called "+tag)
	return api.Snapshot{}
}

func TestEveryBootRunsTheRecipe(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"a restart after a branch, a cold spawn, and a build with another size": func(t *testing.T, d *daemon) {
			buildApp(t, d)
			b := d.StartFrom("app")
			b.Branch("saved")
			assert.Empty(t, b.Restart().Warning)
			requireApp(t, b)
			requireApp(t, d.StartFrom("app", api.ChildOptions{Cold: true}))
			require.NoError(t, failure(d.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: "smaller", From: "app", MemoryMiB: new(int64(384))})))
			requireApp(t, d.StartFrom("smaller"))
			assert.Equal(t, 3, d.Calls("Hypervisor.Boot"))
		},
		"a recipe that fails leaves the files in reach": func(t *testing.T, d *daemon) {
			buildApp(t, d)
			b := d.StartFrom("app")
			b.Sh("echo why >broken")
			assert.Contains(t, b.Restart().Warning, "the server in start failed with status 3")
			assert.Equal(t, "why", b.Sh("cat broken"))
		},
		"a kill does not wait for a server that never gets ready": func(t *testing.T, d *daemon) {
			buildApp(t, d)
			b := d.StartFrom("app")
			b.Sh("touch slow")
			restarted := begin(func() (api.Sandbox, error) { return d.Restart(t.Context(), b.ID) })
			advance(time.Second)
			require.Equal(t, []int{1, 0}, []int{d.Calls("Hypervisor.Boot"), len(restarted)})
			began := time.Now()
			b.Kill()
			require.ErrorIs(t, (<-restarted).err, errdefs.NotFound)
			assert.Less(t, time.Since(began), time.Second)
		},
	})
}

func TestRemakes(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"a built snapshot is remade once for another host": func(t *testing.T, d *daemon) {
			buildApp(t, d)
			changeCPU(d)
			before := summaryOf(t, d, "app")
			require.True(t, before.Stale && before.Bootable)
			var spawns errgroup.Group
			for range 3 {
				spawns.Go(func() error { return failure(d.Spawn(t.Context(), api.SpawnRequest{SnapshotTag: "app"})) })
			}
			require.NoError(t, spawns.Wait())
			requireApp(t, d.StartFrom("app"))
			var log strings.Builder
			require.NoError(t, failure(d.FollowBuild(t.Context(), "app", &log)))
			assert.Contains(t, log.String(), "remade app")
			before.Stale = false
			assert.Equal(t, before, summaryOf(t, d, "app"))

			d.RestartDaemon()
			require.NoError(t, failure(d.SetPoolSize(t.Context(), "app", 1)))
			require.Equal(t, 1, pool(t, d, "app").Ready)
			assert.True(t, d.StartFrom("app").Pooled)
			assert.Equal(t, 1, d.Calls("Hypervisor.Boot"))
		},
		"memory that came from a branch is not made up": func(t *testing.T, d *daemon) {
			d.Start().Branch("saved")
			require.NoError(t, failure(d.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: "on-a-branch", From: "saved"})))
			changeCPU(d)
			assert.False(t, summaryOf(t, d, "saved").Bootable)
			err := failure(d.Spawn(t.Context(), api.SpawnRequest{SnapshotTag: "on-a-branch"}))
			require.ErrorIs(t, err, errdefs.Conflict)
			require.ErrorContains(t, err, "Another CPU")
		},
		"an unpack remakes it too": func(t *testing.T, d *daemon) {
			buildApp(t, d)
			other := daemontest.New(t, onAnotherCPU)
			unpacked, err := other.Unpack(t.Context(), bytes.NewReader(pack(t, d.Caller, "app")), client.UnpackOptions{})
			require.NoError(t, err)
			assert.Equal(t, []any{true, false, "", 1}, []any{unpacked.Bootable, unpacked.Stale, unpacked.Warning, other.Calls("Hypervisor.Boot")})
			requireApp(t, other.StartFrom("app"))
		},
		"it does not lock a tenant out": func(t *testing.T, d *daemon) {
			// The remade copy has all of this memory, which is twice the quota.
			heavy := api.SnapshotRequest{Tag: "heavy", From: base, Warm: "ballast = 'xx'" + strings.Repeat("; ballast += ballast", 20)}
			require.NoError(t, failure(d.CreateSnapshot(t.Context(), heavy)))
			require.NoError(t, failure(d.ShareSnapshot(t.Context(), "heavy", true)))
			user := d.NewTenant("small", api.Quota{MaxDiskMiB: new(int64(1))})
			require.NoError(t, failure(user.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: "mine", From: "heavy", Warm: "kept = 1"})))
			changeCPU(d)
			for range 2 {
				assert.Equal(t, "1", user.StartFrom("mine").Eval("kept"))
				d.RestartDaemon()
			}
			assert.Equal(t, 1, d.Calls("Hypervisor.Boot"))
		},
	})
}

func TestARestartWarnsOfFilesThatWereNotFlushed(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		b := d.Start()
		b.Sh("echo kept >/synced; sync; echo lost >/synced")
		b.VM().SetHung(true)
		assert.Contains(t, b.Restart().Warning, "may be behind")
		assert.Equal(t, "kept", b.Sh("cat /synced"))
	})
}

func TestLastStagesNameTheirFailure(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		d.Start().Branch("precious")
		for cause, request := range map[string]api.SnapshotRequest{
			"the server in start failed with status 4:\nno port": {Start: "echo no port; exit 4", Ready: "false"},
			"ready has not succeeded after 20s":                  {Ready: "echo refused; false", ReadyTimeoutSecs: 20},
			"ZeroDivisionError":                                  {Warm: "raise ZeroDivisionError('by zero')"},
			`the user "nobody-else": the guest has no such user`: {User: "nobody-else"},
			"the working directory":                              {Workdir: "/etc/passwd"},
			"no build can make it again":                         {Tag: "precious", Reuse: true},
		} {
			request.Tag, request.From = cmp.Or(request.Tag, "failing"), base
			assert.ErrorContains(t, failure(d.CreateSnapshot(t.Context(), request)), cause)
		}
	})
}

func TestBadBuildsAreRefusedAtOnce(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		const build, upload = "POST /v1/snapshots", "POST /v1/uploads"
		absent := "sha256:" + strings.Repeat("0", 64)
		assertRefusals(t, d.Caller, []refusal{
			{build, `{"tag":"a","wait":false,"packages":["jq; reboot"]}`, 400, "not the name of a Debian package"},
			{build, `{"tag":"a","wait":false,"from":"python","image":"b"}`, 400, "one base"},
			{build, `{"tag":"a","wait":false,"from":"absent"}`, 404, "snapshot absent not found"},
			{build, `{"tag":"a","wait":false,"image":"Not A Name"}`, 400, "not a reference"},
			{build, `{"tag":"a","wait":false,"image":"upload:../token"}`, 400, "not a digest"},
			{build, `{"tag":"a","wait":false,"copy":[{"upload":"` + absent + `","to":"/"}]}`, 404, "send it again"},
			{build, `{"tag":"a","wait":false,"registry_auth":{"username":"u"}}`, 400, "registry_auth"},
			{build, `{"tag":"a","wait":false,"run":[` + strings.Repeat(`"true",`, 256) + `"true"]}`, 400, "the limit is 256"},
			{build, `{"tag":"python","from":"python","reuse":true}`, 400, "from itself"},
			{upload, ``, 400, "empty"},
			{upload, strings.Repeat("no tar", 100), 400, "not a whole tar file"},
			{upload, strings.Repeat("\x00", 4097), 413, "limits.upload_bytes"},
			{"GET /v1/snapshots/absent/log", ``, 404, "no build of absent"},
		}...)
		assert.Equal(t, []string{base}, tags(t, d.Caller))
		uploads, err := os.ReadDir(filepath.Join(d.Config.DataDir, "uploads"))
		require.NoError(t, err)
		assert.Empty(t, uploads)
		assert.Equal(t, 200, send(d.Caller, build, `{"tag":"python","reuse":true}`).Status)
	}, daemontest.WithConfig(func(c *config.Config) { c.Limits.UploadBytes = 4096 }))
}
