package integration

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/errdefs"
)

func withMemory(mib int64) api.ChildOptions { return api.ChildOptions{MemoryMiB: &mib} }

func TestSizesAtSpawn(t *testing.T) {
	larger := api.ChildOptions{VCPUs: new(2), MemoryMiB: new(int64(768)), DiskMiB: new(int64(20 << 10))}
	runEach(t, map[string]func(*testing.T, *daemon){
		"a variant is made once, and goes with its snapshot": func(t *testing.T, d *daemon) {
			buildApp(t, d)
			var spawns errgroup.Group
			for range 3 {
				spawns.Go(func() error {
					return failure(d.Spawn(t.Context(), api.SpawnRequest{SnapshotTag: "app", ChildOptions: larger}))
				})
			}
			require.NoError(t, spawns.Wait())
			d.RestartDaemon()
			b := d.StartFrom("app", larger)
			requireApp(t, b)
			assert.Equal(t, []any{"app", 2, int64(768), int64(20 << 10)}, []any{b.SnapshotTag, b.VCPUs, b.MemoryMiB, b.DiskMiB})
			requireApp(t, d.StartFrom("app", withMemory(512)))
			assert.Equal(t, 1, d.Calls("Hypervisor.Boot"))
			assert.ElementsMatch(t, []string{base, "warmed", "app"}, tags(t, d.Caller))

			for _, b := range listed(t, d.Caller) {
				b.Kill()
			}
			for _, tag := range []string{"app", "warmed"} {
				require.Equal(t, 204, send(d.Caller, "DELETE /v1/snapshots/"+tag, "").Status)
			}
			requireOnlyBase(t, d)
		},
		"the least recently used of too many is dropped, and its sandboxes live on": func(t *testing.T, d *daemon) {
			buildApp(t, d)
			first := d.StartFrom("app", withMemory(300))
			for _, mib := range []int64{301, 302, 303, 304, 305, 306, 307, 308, 301} {
				advance(time.Second)
				d.StartFrom("app", withMemory(mib)).Kill()
			}
			require.Equal(t, 9, d.Calls("Hypervisor.Boot"))
			requireApp(t, first.Fork())
			d.StartFrom("app", withMemory(300))
			require.Equal(t, 10, d.Calls("Hypervisor.Boot"))
		},
		"a branch changes size only with cold": func(t *testing.T, d *daemon) {
			b := d.Start()
			b.Sh("echo kept >/note; sync")
			b.Branch("saved")
			for _, err := range []error{
				failure(d.Spawn(t.Context(), api.SpawnRequest{SnapshotTag: "saved", ChildOptions: larger})), failure(d.Fork(t.Context(), b.ID, larger)),
			} {
				assert.ErrorIs(t, err, errdefs.Invalid)
				assert.ErrorContains(t, err, "`cold`")
			}
			cold := larger
			cold.Cold = true
			booted := d.StartFrom("saved", cold)
			assert.Equal(t, []any{"kept", int64(768)}, []any{booted.Sh("cat /note"), booted.MemoryMiB})
		},
		"a variant's sandbox is paused, branched, compacted and packed as any other": func(t *testing.T, d *daemon) {
			buildApp(t, d)
			b := d.StartFrom("app", larger)
			b.Sh("echo kept >/tmp/note")
			require.NoError(t, failure(d.Pause(t.Context(), b.ID)))
			d.RestartDaemon()
			b.Branch("saved")
			require.Less(t, send(d.Caller, "POST /v1/snapshots/saved/compact", `{"to":"flat"}`).Status, 300)
			other := daemontest.New(t)
			for _, tag := range []string{"saved", "flat"} {
				require.NoError(t, failure(other.Unpack(t.Context(), bytes.NewReader(pack(t, d.Caller, tag)), client.UnpackOptions{})))
				for _, child := range []box{d.StartFrom(tag), other.StartFrom(tag)} {
					requireApp(t, child)
					assert.Equal(t, []any{"kept", int64(20 << 10)}, []any{child.Sh("cat /tmp/note"), child.DiskMiB})
				}
			}
		},
		"a size that cannot be had is refused before any boot": func(t *testing.T, d *daemon) {
			const call = "POST /v1/sandboxes"
			assertRefusals(t, d.Caller, []refusal{
				{call, `{"snapshot_tag":"python","disk_mib":1024}`, 400, "cannot shrink"},
				{call, `{"snapshot_tag":"python","memory_mib":1}`, 400, "memory_mib"},
				{call, `{"snapshot_tag":"python","memory_mib":1000000000}`, 400, "memory_mib"},
				{call, `{"snapshot_tag":"python","vcpus":-1}`, 400, "vcpus"},
			}...)
			require.NoError(t, failure(d.ShareSnapshot(t.Context(), base, true)))
			user := d.NewTenant("small", api.Quota{MaxMemoryMiB: new(int64(600))})
			assert.ErrorIs(t, failure(spawn(t, user, larger)), errdefs.OverQuota)
			assert.Zero(t, d.Calls("Hypervisor.Boot"))
		},
	})
}
