package integration

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
)

func TestIdempotencyKeys(t *testing.T) {
	const spawnCall, spawnBody = "POST /v1/sandboxes", `{"snapshot_tag":"python"}`
	runEach(t, map[string]func(*testing.T, *daemon){
		"a call that is sent again runs once, and gets the same reply": func(t *testing.T, d *daemon) {
			b := d.Start()
			sandbox := "POST /v1/sandboxes/" + b.ID
			b.Eval("count = 0")
			for call, body := range map[string]string{
				spawnCall: spawnBody, sandbox + "/fork": `{}`, sandbox + "/exec": `{"args":["sh","-c","echo ran >>/ran"]}`,
				sandbox + "/eval": `{"code":"count += 1"}`, sandbox + "/processes": `{"args":["sleep","1000"]}`,
			} {
				first, again := send(d.Caller, call, body, api.IdempotencyKey, call[len(call)-4:]), send(d.Caller, call, body, api.IdempotencyKey, call[len(call)-4:])
				assert.Less(t, first.Status, 300, first.Body)
				assert.Equal(t, []any{first.Status, first.Body}, []any{again.Status, again.Body})
			}
			assert.Equal(t, []any{"ran", "1", 1, 3}, []any{b.Sh("cat /ran"), b.Eval("count"), b.VM().Jobs(), len(d.VMs())})
		},
		"keys outlast the daemon": func(t *testing.T, d *daemon) {
			spawned := func() string {
				var children []api.Sandbox
				send(d.Caller, spawnCall, spawnBody, api.IdempotencyKey, "spawn").Decode(&children)
				return children[0].ID
			}
			id := spawned()
			exec := func(script string) daemontest.Reply {
				return send(d.Caller, "POST /v1/sandboxes/"+id+"/exec", `{"args":["sh","-c","`+script+`"]}`, api.IdempotencyKey, "exec")
			}
			require.Equal(t, http.StatusOK, exec("echo ran >>/ran").Status)
			assert.Equal(t, http.StatusBadRequest, exec("true").Status, "another call under the same key")
			d.Box(id).Sh("true") // which releases the first
			d.RestartDaemon()
			assert.Equal(t, id, spawned())
			assert.Contains(t, exec("echo ran >>/ran").Body, "has run before")
			assert.Equal(t, []any{"ran", 1}, []any{d.Box(id).Sh("cat /ran"), len(d.VMs())})
		},
		"a call that was withdrawn is not carried out later": func(t *testing.T, d *daemon) {
			withdrawal := send(d.Caller, spawnCall, spawnBody, api.IdempotencyKey, "key", api.ReplayOnly, "true")
			late := send(d.Caller, spawnCall, spawnBody, api.IdempotencyKey, "key")
			assert.Equal(t, []int{409, 409, 0}, []int{withdrawal.Status, late.Status, len(d.VMs())})
		},
	})
}
