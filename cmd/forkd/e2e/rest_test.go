package e2e

import (
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/base/version"
	"github.com/forkd/forkd/core/errdefs"
)

type head struct {
	StatusCode int
	Header     http.Header
}

func (d *daemon) request(t *testing.T, token, call string, body io.Reader) (head, string) {
	t.Helper()
	method, path, _ := strings.Cut(call, " ")
	request, err := http.NewRequestWithContext(within(t), method, d.URL()+path, body)
	require.NoError(t, err)
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return head{response.StatusCode, response.Header}, string(reply)
}

type refusal struct {
	call, body string
	status     int
	cause      string
}

func (d *daemon) requireRefusals(t *testing.T, refusals []refusal) {
	for _, r := range refusals {
		response, reply := d.request(t, d.token(), r.call, strings.NewReader(r.body))
		var failure api.Error
		require.NoError(t, json.Unmarshal([]byte(reply), &failure), reply)
		require.Equal(t, r.status, response.StatusCode, "%s %.100s: %s", r.call, r.body, reply)
		require.Contains(t, failure.Message, r.cause, "%s %.100s", r.call, r.body)
		require.NotEmpty(t, failure.Code)
	}
}

func TestBadRequestsAreRefusedByName(t *testing.T) {
	testenv.NotInLab(t)
	d := newDaemon(t, "FORKD_LIMITS_REQUEST_BYTES=1MiB")
	child := d.one(t)
	const spawn, build = "POST /v1/sandboxes", "POST /v1/snapshots"
	exec := spawn + "/" + child.ID + "/exec"
	d.requireRefusals(t, []refusal{
		{spawn, `{"snapshot_tag":"absent"}`, 404, "snapshot absent not found"},
		{spawn, `{"snapshot_tag":"../up"}`, 400, "tag"},
		{spawn, `{}`, 400, "snapshot_tag"},
		{spawn, ``, 400, "body"},
		{spawn, `null`, 400, "malformed"},
		{spawn, `{"snapshot_tag":`, 400, "malformed"},
		{spawn, `{"snapshot_tag":"python"} {}`, 400, "malformed"},
		{spawn, "{\"snapshot_tag\":\"\xff\"}", 400, "UTF-8"},
		{spawn, strings.Repeat("[", 100_000), 400, "malformed"},
		{spawn, `{"snapshot_tag":"python","n":0}`, 400, "from 1 to 1000"},
		{spawn, `{"snapshot_tag":"python","n":1001}`, 400, "from 1 to 1000"},
		{spawn, `{"snapshot_tag":"python","n":1e30}`, 400, "n"},
		{spawn, `{"snapshot_tag":"python","n":"2"}`, 400, "n: expected integer"},
		{spawn, `{"snapshot_tag":"python","memory_limt_mib":64}`, 400, `unknown field "memory_limt_mib"`},
		{spawn, `{"snapshot_tag":"python","env":{"A=B":"c"}}`, 400, "A=B"},
		{spawn, `{"snapshot_tag":"python","labels":{"":"c"}}`, 400, "labels"},
		{spawn, `{"snapshot_tag":"` + strings.Repeat("x", 1<<20) + `"}`, 413, "limits.request_bytes"},
		{exec, `{"args":[]}`, 400, "args"},
		{exec, `{"args":["a\u0000b"]}`, 400, "NUL"},
		{exec, `{"args":["true"],"timeout_secs":-1}`, 400, "timeout_secs"},
		{exec, `{"args":["true"],"encoding":"hex"}`, 400, "encoding"},
		{exec, `{"args":["cat"],"encoding":"base64","stdin":"?"}`, 400, "stdin"},
		{spawn + "/absent/exec", `{"args":["true"]}`, 404, "sandbox absent not found"},
		{spawn + "/absent/eval", `{"code":"1"}`, 404, "sandbox absent not found"},
		{spawn + "/absent/ping", ``, 404, "sandbox absent not found"},
		{"DELETE /v1/sandboxes/absent", ``, 404, "sandbox absent not found"},
		{"GET /v1/sandboxes?label=novalue", ``, 400, "key=value"},
		{"GET /v1/sandboxes?lable=a=b", ``, 400, "lable"},
		{build, `{"tag":"python"}`, 400, "already exists"},
		{build, `{"tag":"a b"}`, 400, "tag"},
		{build, `{"tag":"new","vcpus":33}`, 400, "vcpus"},
		{build, `{"tag":"new","memory_mib":8}`, 400, "memory_mib"},
		{build, `{"tag":"new","rootfs":"/absent.ext4"}`, 400, "/absent.ext4"},
		{build, `{"tag":"new","rootfs":"/etc/passwd"}`, 400, "not an ext4"},
		{build, `{"tag":"new","kernel":"/etc/passwd"}`, 400, "/etc/passwd"},
		{"DELETE /v1/snapshots/absent", ``, 404, "snapshot absent not found"},
		{"DELETE /v1/snapshots/python?cascade=true&force=true", ``, 400, "exclude"},
		{"GET /v2/anything", ``, 404, "no route"},
		{"PUT /v1/sandboxes", ``, 405, "GET, POST"},
	})
	// With no length declared, the limit still holds.
	response, _ := d.request(t, d.token(), spawn, io.MultiReader(strings.NewReader(strings.Repeat(" ", 1<<20+1))))
	require.Equal(t, 413, response.StatusCode)

	require.NoError(t, d.Kill(within(t), child.ID))
	require.Empty(t, d.leftovers())
	require.Len(t, entries(t, d.dir+"/snapshots"), 1)
}

func TestFullHostIsRefusedAtOnce(t *testing.T) {
	testenv.SlowInLab(t)
	d := newDaemon(t, "FORKD_LIMITS_CHILD_RESERVE_BYTES=64GiB")
	_, err := d.Spawn(within(t), api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{N: new(1000)}})
	require.ErrorIs(t, err, errdefs.Unavailable)
	require.ErrorContains(t, err, "the host is full")
}

func TestEveryRouteButHealthNeedsTheToken(t *testing.T) {
	testenv.RequireVMs(t)
	_, reply := shared.request(t, shared.token(), "GET /openapi.json", nil)
	var document struct{ Paths map[string]map[string]any }
	require.NoError(t, json.Unmarshal([]byte(reply), &document))
	require.Contains(t, document.Paths, "/v1/sandboxes/{id}/exec")
	document.Paths["/openapi.json"] = map[string]any{"get": nil}
	for path, methods := range document.Paths {
		for method := range methods {
			for token, cause := range map[string]string{"": "token is required", shared.token() + "x": "token is wrong"} {
				response, reply := shared.request(t, token, strings.ToUpper(method)+" "+path, nil)
				if path == "/healthz" {
					require.JSONEq(t, `{"ok":true}`, reply)
					continue
				}
				require.Equal(t, 401, response.StatusCode, path)
				require.Contains(t, reply, cause)
			}
		}
	}
}

func TestRepliesKeepTheRustForkdsShape(t *testing.T) {
	testenv.RequireVMs(t)
	fields := func(call, body string, status int) map[string]any {
		response, reply := shared.request(t, shared.token(), call, strings.NewReader(body))
		require.Equal(t, status, response.StatusCode, reply)
		var object map[string]any
		require.NoError(t, json.NewDecoder(strings.NewReader(strings.TrimPrefix(reply, "["))).Decode(&object))
		return object
	}
	requireKeys := func(object map[string]any, keys string) {
		for key := range strings.FieldsSeq(keys) {
			require.Contains(t, object, key)
		}
	}
	// With a byte-order mark, nulls and the switches that have no effect.
	child := fields("POST /v1/sandboxes", "\ufeff"+`{"snapshot_tag":"python","n":1,"memory_limit_mib":null,"per_child_netns":true,
		"prewarm":true,"live_fork":true,"hugepages":false,"labels":{"shape":"a,b=c"}}`, 201)
	id := child["id"].(string)
	shared.own(t, []api.Sandbox{{ID: id}}, nil)
	requireKeys(child, "snapshot_tag guest_addr created_at_unix has_branched branch_count netns pid memory_limit_mib last_branch_memory_path")
	require.Equal(t, id, fields("GET /v1/sandboxes?label=shape=a,b=c", "", 200)["id"])
	_, none := shared.request(t, shared.token(), "GET /v1/sandboxes?label=shape=other", nil)
	require.JSONEq(t, "[]", none)
	requireKeys(fields("GET /v1/snapshots", "", 200), "tag dir created_at_unix status bootable")
	requireKeys(fields("GET /v1/snapshots/python/info", "", 200), "tag dir memory_logical_bytes memory_physical_bytes vmstate_bytes chain_depth dependents ancestors")
	requireKeys(fields("POST /v1/sandboxes/"+id+"/ping", "", 200), "pong numpy_version pid agent_lang warmup_ready")
	require.Subset(t, fields("POST /v1/sandboxes/"+id+"/eval", `{"code":"1+1"}`, 200), map[string]any{"result": "2", "error": nil, "exit_code": 0.0})
	require.Equal(t, map[string]any{"version": version.Version, "api": "v1"}, fields("GET /version", "", 200))

	response, metrics := shared.request(t, shared.token(), "GET /metrics", nil)
	require.Equal(t, "text/plain; version=0.0.4", response.Header.Get("Content-Type"))
	require.Subset(t, strings.Split(metrics, "\n"), []string{"forkd_sandboxes_active 1", "forkd_snapshots_total 1", `forkd_build_info{version="` + version.Version + `"} 1`})
}
