package integration

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
)

// e2b is a sandbox as E2B's SDKs see it. The tests with the SDKs themselves are in Python.
type e2b struct {
	ID      string `json:"sandboxID"`
	Access  string `json:"envdAccessToken"`
	Traffic string `json:"trafficAccessToken"`

	caller *caller
}

func control(c *caller, call, body string, headers ...string) daemontest.Reply {
	return send(c, call, body, append(headers, "Authorization", "", "X-Api-Key", api.E2BKey(c.Token))...)
}

func createE2B(t *testing.T, c *caller, body string) e2b {
	reply, s := control(c, "POST /sandboxes", body), e2b{caller: c}
	require.Equal(t, http.StatusCreated, reply.Status, reply.Body)
	reply.Decode(&s)
	return s
}

func (s e2b) post(action, body string) int {
	return control(s.caller, "POST /sandboxes/"+s.ID+"/"+action, body).Status
}

func (s e2b) envd(call, body string, headers ...string) daemontest.Reply {
	return send(s.caller, call, body, append([]string{"Authorization", "", "E2b-Sandbox-Id", s.ID, "X-Access-Token", s.Access, "Content-Type", "application/json"}, headers...)...)
}

// run starts a command through the Connect protocol, and returns its output and exit code.
func (s e2b) run(t *testing.T, script string) (stdout string, code int) {
	request := fmt.Sprintf(`{"process":{"cmd":"/bin/bash","args":["-l","-c",%q]}}`, script)
	envelope := string(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(request)))) + request
	body := []byte(s.envd("POST /process.Process/Start", envelope, "Content-Type", "application/connect+json").Body)
	for len(body) > 0 {
		end := 5 + int(binary.BigEndian.Uint32(body[1:]))
		require.LessOrEqual(t, end, len(body), "%s", body)
		var frame struct {
			Error any
			Event struct {
				Data struct{ Stdout []byte }
				End  struct{ ExitCode int }
			}
		}
		require.NoError(t, json.Unmarshal(body[5:end], &frame))
		require.Nil(t, frame.Error)
		stdout, code, body = stdout+string(frame.Event.Data.Stdout), code+frame.Event.End.ExitCode, body[end:]
	}
	return stdout, code
}

func TestE2BControlPlane(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"a sandbox is created, listed, described and killed": func(t *testing.T, d *daemon) {
			s := createE2B(t, d.Caller, `{"templateID":"python:default","metadata":{"a":"b"}}`)
			createE2B(t, d.Caller, `{"templateID":"python"}`)
			var found []map[string]any
			control(d.Caller, "GET /v2/sandboxes?metadata=a%3Db", "").Decode(&found)
			require.Len(t, found, 1)
			assert.Subset(t, found[0], map[string]any{"sandboxID": s.ID, "templateID": base, "state": "running", "memoryMB": 512.0})
			assert.Contains(t, control(d.Caller, "GET /sandboxes/"+s.ID, "").Body, `"onTimeout":"kill"`)
			for _, status := range []int{http.StatusNoContent, http.StatusNotFound} {
				assert.Equal(t, status, control(d.Caller, "DELETE /sandboxes/"+s.ID, "").Status)
			}
		},
		"the timeout kills it, and a connect never shortens that": func(t *testing.T, d *daemon) {
			s := createE2B(t, d.Caller, `{"templateID":"python"}`)
			assert.Equal(t, http.StatusNoContent, s.post("timeout", `{"timeout":100}`))
			assert.Equal(t, http.StatusOK, s.post("connect", `{"timeout":5}`))
			assertTurns(t, d.Box(s.ID), "running", 100*time.Second, gone)
		},
		"a paused one has no timeout, and takes no traffic until it is connected to": func(t *testing.T, d *daemon) {
			s := createE2B(t, d.Caller, `{"templateID":"python","timeout":60,"autoPause":true}`)
			b := d.Box(s.ID)
			assertTurns(t, b, "running", time.Minute, "paused")
			advance(time.Hour)
			assert.Equal(t, []int{502, 409, 404}, []int{s.envd("GET /health", "").Status, s.post("pause", ""), s.post("timeout", `{"timeout":1}`)})
			assert.Equal(t, []int{201, 409}, []int{s.post("connect", `{"timeout":30}`), s.post("resume", "")})
			assertTurns(t, b, "running", 30*time.Second, "paused")
		},
		"traffic wakes one that asked for that, from its disk if it kept no memory": func(t *testing.T, d *daemon) {
			s := createE2B(t, d.Caller, `{"templateID":"python","timeout":60,"autoPause":true,"autoResume":{"enabled":true}}`)
			s.run(t, "echo kept >note")
			require.Equal(t, http.StatusNoContent, s.post("pause", `{"memory":false}`))
			output, _ := s.run(t, "cat note")
			assert.Equal(t, []any{"kept\n", 1}, []any{output, d.Calls("Hypervisor.Boot")})
		},
		"a fork has its source's files and tokens of its own": func(t *testing.T, d *daemon) {
			s := createE2B(t, d.Caller, `{"templateID":"python"}`)
			s.run(t, "echo kept >note")
			var forks []struct{ Sandbox e2b }
			control(d.Caller, "POST /sandboxes/"+s.ID+"/fork", `{"count":2}`).Decode(&forks)
			require.Len(t, forks, 2)
			child := forks[1].Sandbox
			child.caller = d.Caller
			assert.Equal(t, "kept\n", child.envd("GET /files?path=note", "").Body)
			assert.Equal(t, http.StatusUnauthorized, child.envd("GET /health", "", "X-Access-Token", s.Access).Status)
		},
		"a create that is sent again under its key makes one sandbox": func(t *testing.T, d *daemon) {
			create := func() string {
				return control(d.Caller, "POST /sandboxes", `{"templateID":"python"}`, api.IdempotencyKey, "key").Body
			}
			first := create()
			assert.JSONEq(t, first, create())
			assert.Len(t, d.VMs(), 1)
		},
		"network rules become a policy and secrets that are never shown": func(t *testing.T, d *daemon) {
			s := createE2B(t, d.Caller, `{"templateID":"python","network":{"denyOut":["0.0.0.0/0"],"allowOut":["api.test"],
				"rules":{"api.test":[{"transform":{"headers":{"authorization":"Bearer hunter2"}}}]}}}`)
			b, path := d.Box(s.ID), "/sandboxes/"+s.ID
			egress := b.VM().Egress()
			assert.Equal(t, []string{"api.test"}, egress.GetPolicy().GetAllow())
			require.Len(t, egress.GetSecrets(), 1)
			assert.Equal(t, "Bearer hunter2", egress.GetSecrets()[0].GetValue())
			assert.NotContains(t, b.Sh("env")+control(d.Caller, "GET "+path, "").Body, "hunter2")
			require.Equal(t, http.StatusNoContent, control(d.Caller, "PUT "+path+"/network", `{"allow_internet_access":false}`).Status)
			egress = b.VM().Egress()
			assert.Equal(t, []any{true, 0, 0}, []any{egress.GetPolicy().GetRestricted(), len(egress.GetPolicy().GetAllow()), len(egress.GetSecrets())})
		},
		"mistakes are refused in E2B's shape": func(t *testing.T, d *daemon) {
			s := createE2B(t, d.Caller, `{"templateID":"python"}`)
			for _, r := range []refusal{
				{"POST /sandboxes", `{"templateID":"absent"}`, 404, "absent"},
				{"POST /sandboxes", `{"templateID":"python","timeout":-1}`, 400, "timeout"},
				{"POST /sandboxes", `{"templateID":"python","tiemout":1}`, 400, "tiemout"},
				{"POST /sandboxes", `{"templateID":"python","iam":{}}`, 400, "iam"},
				{"POST /sandboxes/" + s.ID + "/fork", `{"count":101}`, 400, "count"},
				{"POST /sandboxes/" + s.ID + "/timeout", `{}`, 400, "timeout is required"},
				{"PUT /sandboxes/" + s.ID + "/network", `{"egressProxy":{"address":"proxy.test:1080"}}`, 400, "egressProxy"},
				{"GET /teams", ``, 501, "does not support"},
			} {
				var got struct {
					Code    int
					Message string
				}
				reply := control(d.Caller, r.call, r.body)
				reply.Decode(&got)
				assert.Equal(t, []int{r.status, r.status}, []int{reply.Status, got.Code}, r.body)
				assert.Contains(t, got.Message, r.cause)
			}
			assert.Equal(t, http.StatusUnauthorized, control(d.As("wrong"), "GET /sandboxes", "").Status)
			assert.Equal(t, http.StatusNotFound, control(d.NewTenant("other", api.Quota{}), "GET /sandboxes/"+s.ID, "").Status)
		},
	})
}

func TestE2BSandbox(t *testing.T) {
	const create = `{"templateID":"python","timeout":600,"envVars":{"OWN":"yes"}}`
	runEach(t, map[string]func(*testing.T, *daemon){
		"a command runs as E2B's user, with its variables": func(t *testing.T, d *daemon) {
			s := createE2B(t, d.Caller, create)
			output, code := s.run(t, "whoami; sleep 200; echo $OWN $E2B_SANDBOX_ID; exit 3")
			assert.Equal(t, []any{"user\nyes " + s.ID + "\n", 3}, []any{output, code})
		},
		"files are written, watched, listed and read": func(t *testing.T, d *daemon) {
			const service = "POST /filesystem.Filesystem/"
			s := createE2B(t, d.Caller, create)
			require.Equal(t, http.StatusOK, s.envd(service+"MakeDir", `{"path":"app"}`).Status)
			watcher := s.envd(service+"CreateWatcher", `{"path":"app"}`).Body
			written := s.envd("POST /files?path=app/a.txt", "text", "Content-Type", "application/octet-stream")
			require.Equal(t, http.StatusOK, written.Status, written.Body)
			assert.Contains(t, s.envd(service+"GetWatcherEvents", watcher).Body, "EVENT_TYPE_CREATE")
			assert.Contains(t, s.envd(service+"ListDir", `{"path":"app"}`).Body, `"/home/user/app/a.txt"`)
			assert.Equal(t, "text", s.envd("GET /files?path=app/a.txt", "").Body)
			assert.Contains(t, s.envd(service+"Stat", `{"path":"absent"}`).Body, `"not_found"`)
		},
		"the traffic token opens a server's port, and not the guest's daemon": func(t *testing.T, d *daemon) {
			s := createE2B(t, d.Caller, create)
			require.NoError(t, failure(d.StartProcess(t.Context(), s.ID, api.ProcessRequest{Args: api.Shell("echo hello >/page; http-server 80")})))
			get := func(port, token string) daemontest.Reply {
				return s.envd("GET /page", "", "X-Access-Token", "", "E2b-Sandbox-Port", port, "E2b-Traffic-Access-Token", token)
			}
			assert.Equal(t, "hello\n", get("80", s.Traffic).Body)
			assert.Equal(t, []int{403, 401, 502}, []int{get("80", "").Status, get("49983", s.Traffic).Status, get("81", s.Traffic).Status})
		},
		"its tokens end with the API key that they came from": func(t *testing.T, d *daemon) {
			s := createE2B(t, d.NewTenant("keyed", api.Quota{}), create)
			assert.Equal(t, http.StatusNoContent, s.envd("GET /health", "").Status)
			require.NoError(t, failure(d.IssueToken(t.Context(), "keyed", api.TokenRequest{RevokeOthers: true})))
			assert.Equal(t, http.StatusUnauthorized, s.envd("GET /health", "").Status)
		},
	})
}
