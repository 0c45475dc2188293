package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image/oci/ocitest"
	"github.com/forkd/forkd/core/tenant/audit"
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
	for _, c := range []struct {
		name string
		run  func(*testing.T, *daemon)
		slow bool
	}{
		{"every route with no token, a wrong one and another tenant's", walkEveryRoute, false},
		{"tokens", tenantTokens, false},
		{"the host is the administrator's", hostIsAdmins, false},
		{"quotas", quotasHold, false},
		{"volumes", tenantVolumes, false},
		{"the command line", tenantCommands, true},
		{"names and shared snapshots", privateNames, true},
		{"builds", privateBuilds, true},
		{"the disk quota", diskQuotaHolds, true},
		{"a restart and a deletion", tenantLasts, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.slow {
				testenv.NotInLab(t)
				testenv.Slow(t)
			}
			c.run(t, d)
		})
	}
}

func TestEmulatingDaemonRefusesTenants(t *testing.T) {
	testenv.RequireHypervisor(t, "qemu")
	if !strings.Contains(shared.log(), "isolation=emulated") {
		t.Skip("guests have KVM here")
	}
	shared.requireRefusals(t, []refusal{{"POST /v1/tenants", `{"name":"a"}`, 400, "set require_kvm to false"}})
}

func tenantTokens(t *testing.T, d *daemon) {
	ctx, first := within(t), d.newTenant(t, "keyed", api.Quota{})
	d.requireRefusals(t, []refusal{
		{"POST /v1/tenants", `{"name":"keyed"}`, 409, "already exists"},
		{"POST /v1/tenants", `{"name":""}`, 400, "name"},
		{"POST /v1/tenants", `{"name":"a/b"}`, 400, "name"},
		{"POST /v1/tenants", `{"name":"a","max_cpu":-1}`, 400, "max_cpu"},
		{"POST /v1/tenants", `{"name":"a","max_sandbox":1}`, 400, "max_sandbox"},
		{"POST /v1/tenants", `{"name":"a","network":{"allow":["http://a"]}}`, 400, "network.allow"},
		{"PATCH /v1/tenants/keyed", `{"unlimited":["all"]}`, 400, "unlimited"},
		{"DELETE /v1/tenants/absent", ``, 404, "tenant absent not found"},
		{"DELETE /v1/tenants/keyed/tokens/absent", ``, 404, "token absent"},
	})
	issued, err := d.IssueToken(ctx, "keyed", api.TokenRequest{})
	require.NoError(t, err)
	second := d.as(t, issued.Token)
	events, _ := second.handshake(t, "/v1/events", second.bearer())
	var event api.StreamReply
	require.NoError(t, events.ReadJSON(&event))

	require.NoError(t, d.RevokeToken(ctx, "keyed", issued.ID))
	require.NoError(t, events.ReadJSON(&event))
	require.Equal(t, errdefs.Unauthorized, event.Code, "a websocket ends with its token")
	_, err = second.Sandboxes(ctx)
	require.ErrorIs(t, err, errdefs.Unauthorized)
	require.Equal(t, []string{"python"}, first.tagList(t))

	rotated, err := d.IssueToken(ctx, "keyed", api.TokenRequest{RevokeOthers: true})
	require.NoError(t, err)
	_, err = first.Sandboxes(ctx)
	require.ErrorIs(t, err, errdefs.Unauthorized)
	d.as(t, rotated.Token).requireRefusals(t, []refusal{{"POST /v1/sandboxes/sb-0/exec?x=hunter2", `{"args":["hunter2"]}`, 400, "x"}})

	var entries []audit.Entry
	eventually(t, "the call is in the audit log", func() bool {
		entries = d.auditLog(t)
		return slices.ContainsFunc(entries, func(e audit.Entry) bool { return e.TokenID == rotated.ID })
	})
	has := func(who, what string, status int, detail func(audit.Entry) bool) {
		require.True(t, slices.ContainsFunc(entries, func(e audit.Entry) bool {
			return e.Role+e.Tenant == who && e.Method+" "+e.Route == what && e.Status == status && detail(e)
		}), "%s %s", who, what)
	}
	has("admin", "POST /v1/tenants/{name}/tokens", 201, func(e audit.Entry) bool { return slices.Contains(e.Created, rotated.ID) })
	has("none", "GET /v1/sandboxes", 401, func(e audit.Entry) bool { return e.Code == "unauthorized" })
	has("tenantkeyed", "POST /v1/sandboxes/{id}/exec", 400, func(e audit.Entry) bool { return e.Object["id"] == "sb-0" })

	_, listed := d.request(t, d.token(), "GET /v1/tenants", nil)
	written := listed + d.log()
	for _, name := range []string{"store.db", "audit.log"} {
		content, err := os.ReadFile(filepath.Join(d.dir, name))
		require.NoError(t, err)
		written += string(content)
	}
	for _, secret := range []string{first.token(), issued.Token, rotated.Token, d.token(), "hunter2"} {
		require.False(t, strings.Contains(written, secret))
	}
}

func (d *daemon) auditLog(t testing.TB) (entries []audit.Entry) {
	content, err := os.ReadFile(filepath.Join(d.dir, "audit.log"))
	require.NoError(t, err)
	for line := range bytes.Lines(content[:bytes.LastIndexByte(content, '\n')+1]) {
		var entry audit.Entry
		require.NoError(t, json.Unmarshal(line, &entry))
		entries = append(entries, entry)
	}
	return entries
}

func hostIsAdmins(t *testing.T, d *daemon) {
	const build, alone = "POST /v1/snapshots", "for the administrator alone"
	registry := ocitest.NewRegistry(t)
	reference := registry.Push(t, "team/app:1", ocitest.Image(t, v1.Config{}, layerOf(t, ocitest.File("a", "a"))))
	login := `","registry_auth":{"username":"` + ocitest.Username + `","password":"` + ocitest.Password + `"}}`
	d.newTenant(t, "plain", api.Quota{}).requireRefusals(t, []refusal{
		{build, `{"tag":"new","rootfs":"` + filepath.Join(t.TempDir(), "absent") + `"}`, 403, alone},
		{build, `{"tag":"new","kernel":"` + d.logPath() + `"}`, 403, alone},
		{build, `{"tag":"new","image":"` + reference + login, 403, alone},
		{build, `{"tag":"new","image":"` + strings.Replace(reference, "127.0.0.1", "localhost", 1) + login, 403, alone},
		{"POST /v1/sandboxes/sb-0/ports", `{"port":80,"host_addr":"127.0.0.1:0"}`, 403, alone},
		{"POST /v1/sandboxes", `{"snapshot_tag":"python","network":{"allow":["` + privateAddress + `"]}}`, 403, "only the administrator can widen"},
		{"DELETE /v1/snapshots/python?force=true", ``, 403, "read-only"},
	})
	require.Zero(t, registry.BlobBytes.Load())
}

func tenantCommands(t *testing.T, d *daemon) {
	user := d.as(t, d.ok(t, "tenant", "create", "acme", "--max-sandboxes", "0", "--max-cpu", "1.5", "--deny", "*.test"))
	user.exitsWith(t, 1, "max_sandboxes is 0", "fork", "--wait-secs", "1000")
	user.exitsWith(t, 1, "administrator alone", "tenant", "list")
	d.exitsWith(t, 2, "fraction", "tenant", "set", "acme", "--max-sandboxes", "1.5")
	d.ok(t, "tenant", "set", "acme", "--max-sandboxes", "none", "--max-memory-mib", "600")
	require.Equal(t, "hello", user.ok(t, "run", "--wait-secs", "60", "--", "echo", "hello"))
	require.Regexp(t, `acme +0 +0 +0 +0/600 +0/1.5 `, d.ok(t, "tenant", "ls"))
	require.Contains(t, user.ok(t, "capacity"), "quota: unlimited sandboxes, 600 MiB of memory")

	rotated := d.as(t, d.ok(t, "tenant", "rotate", "acme"))
	user.exitsWith(t, 1, "token is wrong", "ls")
	rotated.ok(t, "ls")
	d.ok(t, "tenant", "revoke", "acme", strings.Fields(d.ok(t, "tenant", "tokens", "acme"))[2])
	rotated.exitsWith(t, 1, "token is wrong", "ls")
	d.ok(t, "tenant", "delete", "acme")
	require.Equal(t, "[]", d.ok(t, "tenant", "list", "--json"))
}

func privateNames(t *testing.T, d *daemon) {
	ctx, one, two := within(t), d.newTenant(t, "one", api.Quota{}), d.newTenant(t, "two", api.Quota{})
	events, _ := two.handshake(t, "/v1/events", two.bearer())
	boxes := map[string]box{"'admin'": d.one(t), "'one'": one.one(t), "'two'": two.one(t)}
	defer boxes["'admin'"].kill(t)
	for _, whose := range []string{"'admin'", "'one'", "'two'"} {
		boxes[whose].eval(t, "whose = "+whose)
		boxes[whose].branchWith(t, api.BranchRequest{Tag: "same"})
	}
	for whose, b := range boxes {
		_, err := b.daemon.Rollback(ctx, b.ID, "same")
		require.NoError(t, err)
		require.Equal(t, whose, b.eval(t, "whose"))
	}
	for event := (api.Event{}); event.Tag == ""; {
		require.NoError(t, events.ReadJSON(&event))
		require.Contains(t, []string{"", boxes["'two'"].ID}, event.ID)
		require.True(t, event.Snapshot == nil || event.Snapshot.BranchedFrom == boxes["'two'"].ID)
	}
	info, err := one.SnapshotInfo(ctx, "python")
	require.NoError(t, err)
	require.Equal(t, []string{"same"}, info.Dependents)
	require.Empty(t, info.Dir)

	// The administrator's is unseen until it is shared, and a tenant's own comes first.
	require.NoError(t, one.DeleteSnapshot(ctx, "same", client.DeleteOptions{}))
	require.Equal(t, []string{"python"}, one.tagList(t))
	d.ok(t, "tenant", "share", "same")
	require.Equal(t, []string{"python", "same"}, two.tagList(t))
	child := one.childOf(t, "same")
	require.Equal(t, "'admin'", child.eval(t, "whose"))
	child.branchWith(t, api.BranchRequest{Tag: "derived"})
	require.NoError(t, d.DeleteSnapshot(ctx, "same", client.DeleteOptions{Cascade: true}))
	require.Equal(t, "'admin'", one.childOf(t, "derived").eval(t, "whose"))
	require.Equal(t, []string{"python", "same"}, two.tagList(t))

	// What the administrator makes of a tenant's sandbox is the tenant's.
	require.Equal(t, "one", box{child.Sandbox, d}.fork(t, 1)[0].Tenant)
}

func privateBuilds(t *testing.T, d *daemon) {
	drawn := func(user *daemon, tag string) string {
		_, err := user.CreateSnapshot(within(t), api.SnapshotRequest{Tag: tag, From: "python", Run: []string{"cat /proc/sys/kernel/random/uuid >/drawn"}})
		require.NoError(t, err)
		b := user.childOf(t, tag)
		defer b.kill(t)
		return b.sh(t, "cat /drawn")
	}
	one, two := d.newTenant(t, "one", api.Quota{}), d.newTenant(t, "two", api.Quota{})
	first := drawn(one, "app")
	_, err := two.FollowBuild(within(t), "app", io.Discard)
	require.ErrorIs(t, err, errdefs.NotFound)
	require.Equal(t, first, drawn(one, "again"), "its own steps are cached")
	require.NotEqual(t, first, drawn(two, "app"))

	d.ok(t, "tenant", "set", "two", "--max-memory-mib", "511")
	d.ok(t, "tenant", "set", "one", "--max-disk-mib", fmt.Sprint(one.usage(t).DiskBytes>>20+2))
	two.requireRefusals(t, []refusal{{"POST /v1/snapshots", `{"tag":"new","from":"python"}`, 429, "max_memory_mib"}})
	one.requireRefusals(t, []refusal{{"POST /v1/snapshots", `{"tag":"new","from":"python","run":["yes | head -c 4M >/big; sync; sleep 200"]}`, 429, "max_disk_mib"}})
}

func tenantLasts(t *testing.T, d *daemon) {
	stored := func() (paths []string) {
		for _, pattern := range []string{"snapshots/*", "layers/*", "uploads/*", "volumes/vol-*", "volumes/*/*"} {
			found, _ := filepath.Glob(filepath.Join(d.dir, pattern))
			paths = append(paths, found...)
		}
		return append(paths, d.leftovers()...)
	}
	before, user := stored(), d.newTenant(t, "lasting", api.Quota{MaxSandboxes: new(2)})
	b, _ := furnish(t, user)
	b.fork(t, 1)[0].do(t, user.Pause)
	user.one(t)
	b.do(t, user.Pause)
	used := user.usage(t)

	d.signal(t, syscall.SIGKILL)
	require.NoError(t, d.serve())
	user = d.as(t, user.token())
	b.daemon = user
	after := user.usage(t)
	require.InEpsilon(t, used.DiskBytes, after.DiskBytes, 0.1)
	used.DiskBytes = after.DiskBytes
	require.Equal(t, used, after)
	require.Equal(t, "1", b.eval(t, "kept"))
	user.requireRefusals(t, []refusal{{"POST /v1/sandboxes", `{"snapshot_tag":"` + victimName + `"}`, 429, "max_sandboxes"}})

	_, err := user.Upload(within(t), bytes.NewReader(ocitest.Tar(t, ocitest.File("a", "a"))))
	require.NoError(t, err)
	running := b.start(t, "sleep 1000")
	require.NoError(t, d.DeleteTenant(within(t), "lasting"))
	require.Error(t, (<-running).err)
	require.ElementsMatch(t, before, stored())
	namesake := d.newTenant(t, "lasting", api.Quota{})
	require.Equal(t, api.Usage{}, namesake.usage(t))
	require.Equal(t, "[]", namesake.ok(t, "workspace", "list", "--json"))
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
