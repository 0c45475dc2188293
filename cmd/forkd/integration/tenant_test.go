package integration

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/tenant/audit"
)

func TestTenants(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"mistakes": func(t *testing.T, d *daemon) {
			d.NewTenant("keyed", api.Quota{})
			assertRefusals(t, d.Caller, []refusal{
				{"POST /v1/tenants", `{"name":"keyed"}`, 409, "already exists"},
				{"POST /v1/tenants", `{"name":""}`, 400, "name"},
				{"POST /v1/tenants", `{"name":"a/b"}`, 400, "name"},
				{"POST /v1/tenants", `{"name":"a","max_cpu":-1}`, 400, "max_cpu"},
				{"POST /v1/tenants", `{"name":"a","max_sandbox":1}`, 400, "max_sandbox"},
				{"POST /v1/tenants", `{"name":"a","network":{"allow":["http://a"]}}`, 400, "network.allow"},
				{"PATCH /v1/tenants/keyed", `{"unlimited":["all"]}`, 400, "unlimited"},
				{"DELETE /v1/tenants/absent", ``, 404, "tenant absent not found"},
				{"DELETE /v1/tenants/keyed/tokens/absent", ``, 404, "token absent"},
			}...)
		},
		"tokens are revoked at once, audited, and never written down": tokensAreRevokedAndAudited,
		"each has its own names, and sees what is shared":             namesArePrivate,
		"each has its own cache of steps, and builds within its quota": func(t *testing.T, d *daemon) {
			drawn := func(user *caller, tag string) string {
				require.NoError(t, failure(user.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: tag, From: base, Run: []string{"noise 32 >/drawn"}})))
				b := user.StartFrom(tag)
				defer b.Kill()
				return b.Sh("cat /drawn")
			}
			one, two := d.NewTenant("one", api.Quota{MaxDiskMiB: new(int64(1))}), d.NewTenant("two", api.Quota{})
			first := drawn(one, "app")
			require.ErrorIs(t, failure(two.FollowBuild(t.Context(), "app", io.Discard)), errdefs.NotFound)
			assert.Equal(t, first, drawn(one, "again"))
			assert.NotEqual(t, first, drawn(two, "app"))
			require.NoError(t, failure(d.UpdateTenant(t.Context(), "two", api.TenantPatch{Quota: api.Quota{MaxMemoryMiB: new(int64(511))}})))
			assertRefusals(t, two, refusal{"POST /v1/snapshots", `{"tag":"new","from":"python"}`, 429, "max_memory_mib"})
			assertRefusals(t, one, refusal{"POST /v1/snapshots", `{"tag":"new","from":"python","run":["noise 1000000 >/big; sync; sleep 200"]}`, 429, "max_disk_mib"})
		},
		"one outlasts the daemon, and its deletion leaves nothing": func(t *testing.T, d *daemon) {
			user := d.NewTenant("lasting", api.Quota{MaxSandboxes: new(2)})
			b, _ := furnish(t, user)
			b.Fork().Pause()
			user.Start()
			b.Pause()
			advance(5 * time.Second)
			used := usage(t, user)
			d.RestartDaemon()
			advance(5 * time.Second)
			after := usage(t, user)
			assert.InEpsilon(t, used.DiskBytes, after.DiskBytes, 0.1) // its upload is gone
			used.DiskBytes = after.DiskBytes
			assert.Equal(t, used, after)
			assert.Equal(t, "1", b.Eval("kept"))
			assertRefusals(t, user, refusal{"POST /v1/sandboxes", `{"snapshot_tag":"` + victimName + `"}`, 429, "max_sandboxes"})

			running := beginScript(t, user, b, "sleep infinity")
			require.NoError(t, d.DeleteTenant(t.Context(), "lasting"))
			require.Error(t, (<-running).err)
			requireOnlyBase(t, d)
			for _, pattern := range []string{"uploads/*", "volumes/vol-*", "volumes/*/*"} {
				left, _ := filepath.Glob(filepath.Join(d.Config.DataDir, pattern))
				assert.Empty(t, left)
			}
			namesake := d.NewTenant("lasting", api.Quota{})
			assert.Zero(t, usage(t, namesake))
			assert.JSONEq(t, "[]", send(namesake, "GET /v1/workspaces", "").Body)
		},
		"one can only narrow its network, and a change reaches its running sandboxes": func(t *testing.T, d *daemon) {
			user := d.NewTenant("bounded", api.Quota{})
			bound := func(allow ...string) {
				require.NoError(t, failure(d.UpdateTenant(t.Context(), "bounded", api.TenantPatch{Network: &api.Network{Allow: allow}})))
			}
			bound("one.test", "two.test")
			b := user.Start()
			assertAllowed := func(allow ...string) {
				t.Helper()
				assert.True(t, b.VM().Egress().GetPolicy().GetRestricted())
				assert.ElementsMatch(t, allow, b.VM().Egress().GetPolicy().GetAllow())
			}
			assertAllowed("one.test", "two.test")
			assertRefusals(t, user, refusal{"PATCH /v1/sandboxes/" + b.ID, `{"network":{"allow":["*.test"]}}`, 403, "*.test"})
			b.Update(api.SandboxPatch{Network: &api.Network{Allow: []string{"one.test"}}})
			assertAllowed("one.test")
			bound("two.test")
			assertAllowed()
		},
	})
}

func tokensAreRevokedAndAudited(t *testing.T, d *daemon) {
	ctx, first := t.Context(), d.NewTenant("keyed", api.Quota{})
	issued, err := d.IssueToken(ctx, "keyed", api.TokenRequest{})
	require.NoError(t, err)
	second := d.As(issued.Token)
	events, _ := second.Websocket("/v1/events")
	var event api.StreamReply
	require.NoError(t, events.ReadJSON(&event))
	require.NoError(t, d.RevokeToken(ctx, "keyed", issued.ID))
	require.NoError(t, events.ReadJSON(&event))
	assert.Equal(t, errdefs.Unauthorized, event.Code, "a websocket ends with its token")
	require.ErrorIs(t, failure(second.Sandboxes(ctx)), errdefs.Unauthorized)
	assert.Equal(t, []string{base}, tags(t, first))
	rotated, err := d.IssueToken(ctx, "keyed", api.TokenRequest{RevokeOthers: true})
	require.NoError(t, err)
	require.ErrorIs(t, failure(first.Sandboxes(ctx)), errdefs.Unauthorized)
	assertRefusals(t, d.As(rotated.Token), refusal{"POST /v1/sandboxes/sb-0/exec?x=hunter2", `{"args":["hunter2"]}`, 400, "x"})

	advance(5 * time.Second)
	read := func(name string) string {
		content, err := os.ReadFile(filepath.Join(d.Config.DataDir, name))
		require.NoError(t, err)
		return string(content)
	}
	var lines []string
	for line := range strings.Lines(read("audit.log")) {
		var e audit.Entry
		require.NoError(t, json.Unmarshal([]byte(line), &e))
		lines = append(lines, fmt.Sprintf("%s%s %s %s %d %v %s %s", e.Role, e.Tenant, e.Method, e.Route, e.Status, e.Created, e.Code, e.Object["id"]))
	}
	assert.Subset(t, lines, []string{
		"admin POST /v1/tenants/{name}/tokens 201 [" + rotated.ID + "]  ",
		"none GET /v1/sandboxes 401 [] unauthorized ",
		"tenantkeyed POST /v1/sandboxes/{id}/exec 400 []  sb-0",
	})
	written := send(d.Caller, "GET /v1/tenants", "").Body + read("store.db") + read("audit.log")
	for _, secret := range []string{first.Token, issued.Token, rotated.Token, d.Token, "hunter2"} {
		assert.False(t, strings.Contains(written, secret), secret)
	}
}

func namesArePrivate(t *testing.T, d *daemon) {
	ctx, one, two := t.Context(), d.NewTenant("one", api.Quota{}), d.NewTenant("two", api.Quota{})
	events, _ := two.Websocket("/v1/events")
	boxes := map[string]box{"'admin'": d.Start(), "'one'": one.Start(), "'two'": two.Start()}
	for _, whose := range []string{"'admin'", "'one'", "'two'"} {
		boxes[whose].Eval("whose = " + whose)
		boxes[whose].Branch("same")
	}
	for whose, b := range boxes {
		b.Rollback("same")
		assert.Equal(t, whose, b.Eval("whose"))
	}
	for event := (api.Event{}); event.Tag == ""; {
		require.NoError(t, events.ReadJSON(&event))
		assert.Contains(t, []string{"", boxes["'two'"].ID}, event.ID)
		assert.True(t, event.Snapshot == nil || event.Snapshot.BranchedFrom == boxes["'two'"].ID)
	}
	assert.Equal(t, []string{"same"}, info(t, one, base).Dependents)
	assert.Empty(t, info(t, one, base).Dir)

	// The administrator's is unseen until it is shared, and a tenant's own comes first.
	require.NoError(t, one.DeleteSnapshot(ctx, "same", client.DeleteOptions{}))
	assert.Equal(t, []string{base}, tags(t, one))
	require.NoError(t, failure(d.ShareSnapshot(ctx, "same", true)))
	assert.ElementsMatch(t, []string{base, "same"}, tags(t, two))
	assert.Equal(t, "'two'", two.StartFrom("same").Eval("whose"))
	child := one.StartFrom("same")
	assert.Equal(t, "'admin'", child.Eval("whose"))
	child.Branch("derived")
	require.NoError(t, d.DeleteSnapshot(ctx, "same", client.DeleteOptions{Cascade: true}))
	assert.Equal(t, "'admin'", one.StartFrom("derived").Eval("whose"))
	assert.ElementsMatch(t, []string{base, "same"}, tags(t, two))

	assert.Equal(t, "one", d.Box(child.ID).Fork().Tenant, "what the administrator makes of a tenant's sandbox is the tenant's")
}

func TestAnEmulatingDaemonSaysSoAndRefusesTenants(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		assert.Equal(t, "emulated", d.Start().Isolation)
		assertRefusals(t, d.Caller, refusal{"POST /v1/tenants", `{"name":"a"}`, 400, "set require_kvm to false"})
		d.Config.RequireKVM = new(false)
		d.RestartDaemon()
		d.NewTenant("a", api.Quota{}).Start()
	}, func(d *daemon) { d.Hypervisor.Isolation = hypervisor.Isolation_ISOLATION_EMULATED })
}

func TestNoTagOfAnotherTenantIsSuggested(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemon) {
		owner, stranger := d.NewTenant("owner", api.Quota{}), d.NewTenant("stranger", api.Quota{})
		owner.Start().Branch("merger-plans")
		const misspelt = `{"snapshot_tag":"merger-plan"}`
		assert.Contains(t, send(owner, "POST /v1/sandboxes", misspelt).Failure().Message, `did you mean "merger-plans"?`)
		assert.Equal(t, "snapshot merger-plan not found", send(stranger, "POST /v1/sandboxes", misspelt).Failure().Message)
	})
}
