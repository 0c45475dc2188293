package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

const allowTenants = "FORKD_REQUIRE_KVM=false"

func newTenantDaemon(t testing.TB, env ...string) *daemon {
	return newDaemon(t, append(env, allowTenants)...)
}

// as is the daemon as the holder of a token sees it, through the Go client and the command line.
func (d *daemon) as(t testing.TB, token string) *daemon {
	c, err := client.New(d.URL(), token)
	require.NoError(t, err)
	return &daemon{Client: c, dir: t.TempDir(), tenantToken: token, env: []string{"FORKD_URL=" + d.URL(), "FORKD_TOKEN=" + token}}
}

// newTenant deletes the tenant when the test ends.
func (d *daemon) newTenant(t testing.TB, name string, quota api.Quota) *daemon {
	ctx := within(t)
	created, err := d.CreateTenant(ctx, api.TenantRequest{Name: name, Quota: quota})
	require.NoError(t, err)
	t.Cleanup(func() {
		if _, err := d.Tenant(ctx, name); err == nil {
			require.NoError(t, d.DeleteTenant(ctx, name))
		}
	})
	return d.as(t, created.Token)
}

func (d *daemon) usage(t testing.TB) api.Usage {
	capacity, err := d.Capacity(within(t))
	require.NoError(t, err)
	return capacity.Tenant.Usage
}

func (d *daemon) tagList(t testing.TB) (tags []string) {
	snapshots, err := d.Snapshots(within(t))
	require.NoError(t, err)
	for _, snapshot := range snapshots {
		tags = append(tags, snapshot.Tag)
	}
	return tags
}

func TestTenants(t *testing.T) {
	testenv.NotInLab(t)
	d := newTenantDaemon(t)
	t.Run("a sandbox counts against its tenant, and is no other's", func(t *testing.T) {
		owner, other := d.newTenant(t, "owner", api.Quota{MaxSandboxes: new(1)}), d.newTenant(t, "other", api.Quota{})
		b := owner.one(t)
		require.Equal(t, "2", b.eval(t, "1 + 1"))
		require.ErrorIs(t, failure(owner.Fork(within(t), b.ID, api.ChildOptions{})), errdefs.OverQuota)
		require.ErrorIs(t, failure(other.Ping(within(t), b.ID)), errdefs.NotFound)
		require.NoError(t, d.DeleteTenant(within(t), "owner"))
		require.Empty(t, d.leftovers())

		require.ErrorIs(t, failure(owner.Sandboxes(within(t))), errdefs.Unauthorized)
		other.requireRefusals(t, []refusal{{"POST /v1/sandboxes/sb-0/exec?x=hunter2", `{"args":["hunter2"]}`, 400, "x"}})
		for _, secret := range []string{owner.token(), other.token(), d.token(), "hunter2"} {
			require.NotContains(t, d.log(), secret)
		}
	})
	t.Run("volumes", func(t *testing.T) { tenantVolumes(t, d) })
	t.Run("the disk quota", func(t *testing.T) {
		testenv.Slow(t)
		diskQuotaHolds(t, d)
	})
}

func TestEmulatingDaemonRefusesTenants(t *testing.T) {
	testenv.RequireHypervisor(t, "qemu")
	if !strings.Contains(shared.log(), "isolation=emulated") {
		t.Skip("guests have KVM here")
	}
	shared.requireRefusals(t, []refusal{{"POST /v1/tenants", `{"name":"a"}`, 400, "set require_kvm to false"}})
}

func TestTenantsPackagesGoIntoItsGuest(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	mirror, _ := debianMirror(t, map[string]string{"tiny-tool": "bash"})
	d := newTenantDaemon(t, "FORKD_DEBIAN_MIRROR="+mirror)
	one := d.newTenant(t, "one", api.Quota{})
	_, err := one.CreateSnapshot(within(t), api.SnapshotRequest{Tag: "tools", Packages: []string{"tiny-tool"}})
	require.ErrorContains(t, err, "NO_PUBKEY", "the guest's keys do not know this mirror")
	var log strings.Builder
	_, _ = one.FollowBuild(within(t), "tools", &log)
	require.Contains(t, log.String(), "[1/1] packages tiny-tool")
}

func TestTenantCanOnlyNarrowItsNetwork(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	w := newInternet(t)
	d := w.daemon(t, allowTenants)
	w.serverAt(t, privateAddress, "inside.test")
	newEchoServer(t, w.outside, w.server(t, "one.test")+":7", w.server(t, "two.test")+":7", privateAddress+":7")
	user := d.newTenant(t, "bounded", api.Quota{})
	d.ok(t, "tenant", "set", "bounded", "--allow", "one.test,"+privateAddress)
	b := user.prober(t)
	reached := func() (names []string) {
		for _, name := range []string{"one.test", "two.test", privateAddress} {
			if b.probe(t, "tcp, %q", name) == "ok" {
				names = append(names, name)
			}
		}
		return names
	}
	require.Equal(t, []string{"one.test", privateAddress}, reached())
	user.requireRefusals(t, []refusal{{"PATCH /v1/sandboxes/" + b.ID, `{"network":{"allow":["*.test"]}}`, 403, "*.test"}})
	b.setPolicy(t, allowing(privateAddress+":7"))
	require.Equal(t, []string{privateAddress}, reached())
	d.ok(t, "tenant", "set", "bounded", "--allow", "two.test")
	require.Empty(t, reached())
	b.setPolicy(t, api.Network{})
	require.Equal(t, []string{"two.test"}, reached())

	_, err := user.CreateSnapshot(within(t), api.SnapshotRequest{Tag: "built", From: "python", Run: []string{"echo >/dev/tcp/two.test/7 && ! echo >/dev/tcp/one.test/7"}})
	require.NoError(t, err, "a build is held to it too")

	vms, ended := len(d.vmms()), make(chan error)
	go func() {
		ended <- failure(user.CreateSnapshot(within(t), api.SnapshotRequest{Tag: "long", From: "python", Run: []string{"sleep 9000"}}))
	}()
	eventually(t, "the build runs", func() bool { return len(d.vmms()) > vms })
	d.ok(t, "tenant", "set", "bounded", "--allow", "one.test")
	require.ErrorContains(t, <-ended, "network policy has changed")
}
