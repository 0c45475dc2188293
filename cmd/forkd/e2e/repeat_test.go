package e2e

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
)

// postWithKey returns the status 0 if the connection broke.
func (d *daemon) postWithKey(t testing.TB, key, path, body string) (status int, reply string) {
	request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, d.URL()+path, strings.NewReader(body))
	request.Header = d.bearer()
	request.Header.Set(api.IdempotencyKey, key)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(text)
}

func TestALostReplyRunsNothingTwice(t *testing.T) {
	testenv.NotInLab(t)
	target, err := url.Parse(shared.URL())
	require.NoError(t, err)
	var seen sync.Map
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.ModifyResponse = func(reply *http.Response) error {
		if _, again := seen.LoadOrStore(reply.Request.Header.Get(api.IdempotencyKey), true); !again {
			panic(http.ErrAbortHandler)
		}
		return nil
	}
	lossy := httptest.NewServer(proxy)
	defer lossy.Close()
	c, err := client.New(lossy.URL, shared.token())
	require.NoError(t, err)

	spawned, err := c.Spawn(within(t), api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{Labels: map[string]string{"reply": "lost"}}})
	source := shared.own(t, spawned, err)[0]
	_, err = c.Exec(within(t), source.ID, api.ExecRequest{Args: shell("echo exec >>/srv/ran")})
	require.NoError(t, err)
	_, err = c.StartProcess(within(t), source.ID, api.ProcessRequest{Args: shell("sleep 1000")})
	require.NoError(t, err)
	result, err := c.Eval(within(t), source.ID, api.EvalRequest{Code: "print('eval', file=open('/srv/ran', 'a'), flush=True); open('/srv/ran').read()"})
	require.NoError(t, err)
	require.Equal(t, `'exec\neval\n'`, text(result.Result))
	forked, err := c.Fork(within(t), source.ID, api.ChildOptions{})
	shared.own(t, forked, err)

	all, err := shared.Sandboxes(within(t), "reply=lost")
	require.NoError(t, err)
	require.Len(t, all, 2)
	processes, err := shared.Processes(within(t), source.ID)
	require.NoError(t, err)
	require.Len(t, processes, 1)
}

func TestKeysOutlastTheDaemon(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	d := newDaemon(t)
	spawn := func() string {
		status, reply := d.postWithKey(t, "spawn", "/v1/sandboxes", `{"snapshot_tag":"python"}`)
		require.Equal(t, http.StatusCreated, status, reply)
		var children []api.Sandbox
		require.NoError(t, json.Unmarshal([]byte(reply), &children))
		return children[0].ID
	}
	id := spawn()
	exec := func(key, script string) (int, string) {
		body, _ := json.Marshal(api.ExecRequest{Args: shell(script), TimeoutSecs: new(0.0)})
		return d.postWithKey(t, key, "/v1/sandboxes/"+id+"/exec", string(body))
	}
	const short, long = "echo short >>/srv/ran", "echo long >>/srv/ran; until test -e /srv/go; do sleep 0.2; done; cat /srv/ran"
	status, _ := exec("short", short)
	require.Equal(t, http.StatusOK, status)
	status, reply := exec("short", "true")
	require.Equal(t, http.StatusBadRequest, status, reply)
	broke := make(chan int)
	go func() { status, _ := exec("long", long); broke <- status }()
	d.ok(t, "exec", id, "--timeout-secs=0", "--", "sh", "-c", "until grep -q long /srv/ran; do sleep 0.2; done")
	d.signal(t, syscall.SIGKILL)
	require.Zero(t, <-broke)

	require.NoError(t, d.serve())
	require.Equal(t, id, spawn())
	require.Len(t, d.vmms(), 1)
	status, reply = exec("short", short)
	require.Equal(t, http.StatusConflict, status)
	require.Contains(t, reply, "has run before")
	d.ok(t, "exec", id, "--", "touch", "/srv/go")
	status, reply = exec("long", long)
	require.Equal(t, http.StatusOK, status, reply)
	require.Contains(t, reply, `"stdout":"short\nlong\n"`)
}

func TestACancelledSpawnLeavesNoChild(t *testing.T) {
	testenv.NotInLab(t)
	target, err := url.Parse(shared.URL())
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(within(t))
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.ModifyResponse = func(reply *http.Response) error {
		if ctx.Err() == nil {
			cancel()
			<-reply.Request.Context().Done()
		}
		return nil
	}
	slow := httptest.NewServer(proxy)
	defer slow.Close()
	c, err := client.New(slow.URL, shared.token())
	require.NoError(t, err)

	_, err = c.Spawn(ctx, api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{Labels: map[string]string{"reply": "late"}}})
	require.ErrorIs(t, err, context.Canceled)
	left, err := shared.Sandboxes(within(t), "reply=late")
	require.Empty(t, shared.own(t, left, err))
}
