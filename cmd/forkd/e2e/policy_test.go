package e2e

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// reach says how each of one.test and two.test fares.
func (b box) reach(t testing.TB) string {
	t.Helper()
	return b.eval(t, `attempt(tcp, "one.test"), attempt(tcp, "two.test")`)
}

const reachesBoth, reachesOne, reachesNone = "('ok', 'ok')", "('ok', 'unresolved')", "('unresolved', 'unresolved')"

func TestPolicyFollowsItsSandbox(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	onEachNetwork(t, func(t *testing.T, w *internet, d *daemon) {
		if strings.HasSuffix(t.Name(), "user") { // the backend has little part in this
			testenv.Slow(t)
		}
		newEchoServer(t, w.outside, w.server(t, "one.test")+":7", w.server(t, "two.test")+":7")
		b := d.prober(t)
		require.Equal(t, reachesBoth, b.reach(t))
		d.ok(t, "set", b.ID, "--allow", "one.test")
		tag := b.branch(t)
		require.Equal(t, reachesOne, b.reach(t))

		t.Run("through a pause and a rollback, with its denials", func(t *testing.T) {
			denied := func() int64 {
				var denials []api.Denial
				require.NoError(t, json.Unmarshal([]byte(d.ok(t, "denials", b.ID, "--json")), &denials))
				require.Len(t, denials, 1)
				require.Equal(t, "two.test", denials[0].Name)
				return denials[0].Count
			}
			each := denied()
			b.do(t, d.Pause)
			_, err := d.Update(within(t), b.ID, api.SandboxPatch{Network: new(allowing("2001:db8::/32")), Labels: map[string]string{"a": "b"}})
			require.ErrorIs(t, err, errdefs.Unsupported)
			require.Equal(t, each, denied())
			now := b.refresh(t)
			require.Equal(t, []any{"paused", allowing("one.test"), 0}, []any{now.State, now.Network, len(now.Labels)})
			require.Equal(t, reachesOne, b.reach(t))
			_, err = d.Rollback(within(t), b.ID, tag)
			require.NoError(t, err)
			require.Equal(t, reachesOne, b.reach(t))
			require.Equal(t, 3*each, denied())
		})
		t.Run("to forks, and not to snapshots", func(t *testing.T) {
			for flags, want := range map[string]string{
				b.ID + " --deny three.test": reachesOne, b.ID + " --offline": reachesNone, "--tag " + tag: reachesBoth,
			} {
				child := box{api.Sandbox{ID: d.ok(t, strings.Fields("fork "+flags)...)}, d}
				require.Equal(t, want, child.reach(t), flags)
				child.kill(t)
			}
		})
		t.Run("through a workspace's suspension", func(t *testing.T) {
			workspace, err := d.CreateWorkspace(within(t), api.WorkspaceRequest{Name: "desk", SnapshotTag: tag})
			require.NoError(t, err)
			d.ok(t, "set", workspace.LiveSandboxID, "--offline")
			d.ok(t, "workspace", "suspend", "desk")
			workspace, err = d.ResumeWorkspace(within(t), "desk")
			require.NoError(t, err)
			resumed := box{api.Sandbox{ID: workspace.LiveSandboxID}, d}
			require.Equal(t, reachesNone, resumed.reach(t))
			d.ok(t, "set", resumed.ID, "--clear-network")
			require.Equal(t, reachesBoth, resumed.reach(t))
		})
		_, err := d.Spawn(within(t), api.SpawnRequest{SnapshotTag: tag, ChildOptions: api.ChildOptions{Network: new(allowing("127.0.0.1"))}})
		require.ErrorContains(t, err, `"127.0.0.1" cannot be honoured`)
		require.Len(t, d.vmms(), 2)
	})
}

func TestPooledChildHasNoLinkUntilItHasItsPolicy(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	onEachNetwork(t, func(t *testing.T, w *internet, d *daemon) {
		newEchoServer(t, w.outside, w.server(t, "one.test")+":7", w.server(t, "two.test")+":7")
		source := d.prober(t)
		// The pool cannot tell that a thread is at work.
		source.eval(t, `import socket, threading, time
def look_up(born=socket.gethostname()):
    while socket.gethostname() == born: time.sleep(0.05)
    while True: attempt(tcp, "early.test"), time.sleep(0.05)
threading.Thread(target=look_up, daemon=True).start()`)
		tag := source.branch(t)
		d.withPool(t, tag, 2)
		child := d.spawnFrom(t, tag, api.ChildOptions{Network: new(allowing("one.test"))})[0]
		require.True(t, child.Pooled)
		eventually(t, "its thread has tried", func() bool { return strings.Contains(d.ok(t, "denials", child.ID), "early.test") })
		require.NotContains(t, strings.Join(w.queries(), " "), "early.test")
		require.Equal(t, reachesOne, child.reach(t))
	})
}

func TestBadPoliciesAndSecretsAreRefusedByName(t *testing.T) {
	testenv.NotInLab(t)
	const value = "sk-0123456789abcdef"
	secret := func(fields string) string {
		return `"secrets":{"KEY":` + strings.ReplaceAll(fields, "VALUE", value) + "}"
	}
	for backend, causes := range map[string]map[string]string{
		"user": {
			`"network":{"allow":["fine.test","10.0.0.0/33"]}`:             `network.allow: the entry "10.0.0.0/33"`,
			`"network":{"deny":["a.test:http"]}`:                          `network.deny: the entry "a.test:http"`,
			`"network":{"allow":"a.test"}`:                                "network.allow",
			`"network":{"alow":[]}`:                                       `unknown field "network.alow"`,
			secret(`"VALUE"`):                                             "secrets.KEY",
			secret(`{"value":"VALUE"}`):                                   "hosts",
			secret(`{"value":["VALUE"],"hosts":["a.test"]}`):              "secrets.KEY.value",
			secret(`{"value":"VALUE\n","hosts":["a.test"]}`):              "secrets.KEY: its value has a line break",
			secret(`{"value":"VALUE","hosts":["https://a.test"]}`):        `"https://a.test" is a URL`,
			secret(`{"value":"VALUE","hosts":["a.test"],"hots":"VALUE"}`): `unknown field "secrets.KEY.hots"`,
			secret(`{"value":"VALUE" "hosts"}`):                           "malformed",
		},
		"none": {
			`"network":{"allow":["a.test"]}`:               `"none" cannot allow "a.test"`,
			secret(`{"value":"VALUE","hosts":["a.test"]}`): `"none" cannot send them`,
		},
	} {
		d := newDaemon(t, "FORKD_NETWORK="+backend)
		b := d.spawnFrom(t, "python", api.ChildOptions{Network: new(allowing())})[0]
		for fields, cause := range causes {
			for call, body := range map[string]string{
				"POST /v1/sandboxes":                   `{"snapshot_tag":"python",` + fields + "}",
				"POST /v1/sandboxes/" + b.ID + "/fork": "{" + fields + "}",
				"PATCH /v1/sandboxes/" + b.ID:          `{"labels":{"a":"b"},` + fields + "}",
			} {
				response, reply := d.request(t, d.token(), call, strings.NewReader(body))
				var failure api.Error
				require.NoError(t, json.Unmarshal([]byte(reply), &failure), reply)
				require.Equal(t, []any{400, true}, []any{response.StatusCode, strings.Contains(failure.Message, cause)}, "%s %s: %s", call, body, reply)
				require.NotContains(t, reply, value)
			}
		}
		for _, argument := range []string{"KEY=" + value + "@a.test", value + "@a.test", "PATH"} {
			result := d.forkd("fork", "--secret", argument)
			require.Contains(t, result.stderr, "--secret takes NAME@host")
			require.NotContains(t, result.stderr, value)
		}
		_, shown := d.request(t, d.token(), "GET /v1/sandboxes", nil)
		require.Contains(t, shown, `"network":{"allow":[]},"secrets":{}`)
		require.Empty(t, b.refresh(t).Labels)
		require.Len(t, d.vmms(), 1)
		require.NotContains(t, d.log(), value)
		require.NoFileExists(t, d.dir+"/secrets.key")
	}
}
