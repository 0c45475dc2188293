package integration

import (
	"context"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/base/version"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
)

func TestBadRequestsAreRefusedByName(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		child := d.Start()
		const spawn, build = "POST /v1/sandboxes", "POST /v1/snapshots"
		exec := spawn + "/" + child.ID + "/exec"
		assertRefusals(t, d.Caller, []refusal{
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
			{spawn, `{"snapshot_tag":"python","memory_limt_mib":64}`, 400, `unknown field "memory_limt_mib": did you mean "memory_limit_mib"?`},
			{spawn, `{"snapshot_tag":"python","envs":{}}`, 400, `did you mean "env"?`},
			{spawn, `{"template":"python"}`, 400, `did you mean "snapshot_tag"?`},
			{spawn, `{"snapshot_tag":"pyhton"}`, 404, `did you mean "python"?`},
			{spawn, `{"snapshot_tag":"python_data"}`, 404, `did you mean "python-data"?`},
			{spawn, `{"snapshot_tag":"python","network":{"allow":["sb-0123456789abcdef:80"]}}`, 400, "sandboxes cannot reach each other"},
			{exec, `{"session":"main","args":["echo","a"]}`, 400, "one command line"},
			{exec, `{"session":"main","args":["cat"],"stdin":"a"}`, 400, "has no input"},
			{exec, `{"session":"` + strings.Repeat("x", 129) + `","args":[""]}`, 400, "128 bytes"},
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
		}...)

		request, err := http.NewRequest(http.MethodPost, d.URL()+"/v1/sandboxes", io.MultiReader(strings.NewReader(strings.Repeat(" ", 1<<20+1))))
		require.NoError(t, err)
		request.Header.Set("Authorization", "Bearer "+d.Token)
		assert.Equal(t, 413, d.Send(request).Status, "with no length declared")
		child.Kill()
		requireOnlyBase(t, d)
	}, daemontest.WithConfig(func(c *config.Config) { c.Limits.RequestBytes = 1 << 20 }))
}

func TestRepliesKeepTheRustForkdsShape(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		fields := func(call, body string, status int, keys string) (object map[string]any) {
			reply := send(d.Caller, call, body)
			require.Equal(t, status, reply.Status, reply.Body)
			require.NoError(t, json.NewDecoder(strings.NewReader(strings.TrimPrefix(reply.Body, "["))).Decode(&object))
			assert.Subset(t, slices.Collect(maps.Keys(object)), strings.Fields(keys), call)
			return object
		}
		// With a byte-order mark, nulls and the switches that have no effect.
		id := fields("POST /v1/sandboxes", "\ufeff"+`{"snapshot_tag":"python","n":1,"memory_limit_mib":null,"per_child_netns":true,
			"prewarm":true,"live_fork":true,"hugepages":false,"labels":{"shape":"a,b=c"}}`, 201,
			"snapshot_tag guest_addr created_at_unix has_branched branch_count netns pid memory_limit_mib last_branch_memory_path")["id"].(string)
		assert.Equal(t, id, fields("GET /v1/sandboxes?label=shape=a,b=c", "", 200, "")["id"])
		assert.JSONEq(t, "[]", send(d.Caller, "GET /v1/sandboxes?label=shape=other", "").Body)
		fields("GET /v1/snapshots", "", 200, "tag dir created_at_unix status bootable")
		fields("GET /v1/snapshots/python/info", "", 200, "tag dir memory_logical_bytes memory_physical_bytes vmstate_bytes chain_depth dependents ancestors")
		fields("POST /v1/sandboxes/"+id+"/ping", "", 200, "pong numpy_version pid agent_lang warmup_ready")
		assert.Subset(t, fields("POST /v1/sandboxes/"+id+"/eval", `{"code":"1 + 1"}`, 200, ""), map[string]any{"result": "2", "error": nil, "exit_code": 0.0})
		assert.Equal(t, map[string]any{"version": version.Version, "api": "v1"}, fields("GET /version", "", 200, ""))
	})
}

func TestMetricsCountSandboxesCallsAndPauses(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		d.Start().Branch("saved")
		require.ErrorIs(t, failure(d.Sandbox(t.Context(), "sb-absent")), errdefs.NotFound)
		reply := send(d.Caller, "GET /metrics", "")
		assert.Equal(t, "text/plain; version=0.0.4", reply.Header.Get("Content-Type"))
		assert.Subset(t, strings.Split(reply.Body, "\n"), []string{
			"forkd_sandboxes_active 1", "forkd_snapshots_total 2", "forkd_branch_pause_seconds_count 1", `forkd_build_info{version="` + version.Version + `"} 1`,
			`forkd_call_duration_seconds_count{call="spawn",outcome="ok"} 1`,
			`forkd_call_duration_seconds_bucket{call="get-sandbox",outcome="not_found",le="+Inf"} 1`,
		})
	})
}

func TestExec(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"it carries input, environment, user and directory there, and output and status back": func(t *testing.T, d *daemon) {
			b := d.Start(api.ChildOptions{Env: map[string]string{"A": "sandbox", "B": "sandbox"}})
			result, err := d.Exec(t.Context(), b.ID, api.ExecRequest{
				Args: api.Shell("cat; echo $A $B; whoami; pwd; echo last >&2; exit 3"), Stdin: "input\n", Env: map[string]string{"B": "call"}, User: "user", Cwd: "/tmp",
			})
			require.NoError(t, err)
			assert.Equal(t, api.ExecResult{Stdout: "input\nsandbox call\nuser\n/tmp\n", Stderr: "last\n", Ending: api.Ending{ExitCode: 3}}, result)
			result, err = d.Exec(t.Context(), b.ID, api.ExecRequest{Args: []string{"cat"}, Stdin: "AP8=", Encoding: api.Base64})
			require.NoError(t, err)
			assert.Equal(t, "AP8=", result.Stdout)
		},
		"a timeout, a missing program and a missing user differ": func(t *testing.T, d *daemon) {
			b := d.Start()
			for status, request := range map[int]api.ExecRequest{
				124: {Args: []string{"sleep", "31"}}, 126: {Args: []string{"true"}, User: "absent"}, 127: {Args: []string{"absent"}},
			} {
				result, err := d.Exec(t.Context(), b.ID, request)
				require.NoError(t, err)
				assert.Equal(t, []any{status, status == 124}, []any{result.ExitCode, result.TimedOut})
			}
		},
		"output past the limit is flagged, and a value past it is an error": func(t *testing.T, d *daemon) {
			b := d.Start()
			result, err := d.Exec(t.Context(), b.ID, api.ExecRequest{Args: api.Shell("noise 600000; echo whole >&2")})
			require.NoError(t, err)
			assert.Equal(t, []any{1000, "whole\n", true}, []any{len(result.Stdout), result.Stderr, result.Truncated})
			assert.Contains(t, b.Eval("'"+strings.Repeat("x", 1000)+"'"), "limits.output_bytes")
		},
		"a command ends with its caller": func(t *testing.T, d *daemon) {
			b := d.Start()
			ctx, cancel := context.WithCancel(t.Context())
			begin(func() (api.ExecResult, error) {
				return d.Exec(ctx, b.ID, api.ExecRequest{Args: []string{"sleep", "20"}})
			})
			require.Equal(t, 1, b.VM().Jobs())
			cancel()
			advance(time.Second)
			assert.Zero(t, b.VM().Jobs())
		},
	}, daemontest.WithConfig(func(c *config.Config) { c.Limits.OutputBytes = 1000 }))
}
