package e2e

import (
	"crypto/rand"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
)

// The tests with E2B's own packages are in python/tests/vm. This one needs servers on a network.
func TestE2BNetworkRules(t *testing.T) {
	testenv.NotInLab(t)
	world, value := newInternet(t), "sk-"+rand.Text()
	hosts := newSecretHosts(t, world)
	d := world.daemon(t, "SSL_CERT_FILE="+hosts.roots)
	call := func(line, body string, status int) string {
		method, path, _ := strings.Cut(line, " ")
		request, err := http.NewRequestWithContext(within(t), method, d.URL()+path, strings.NewReader(body))
		require.NoError(t, err)
		request.Header.Set("X-Api-Key", api.E2BKey(d.token()))
		response, err := http.DefaultClient.Do(request)
		require.NoError(t, err)
		defer response.Body.Close()
		reply, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		require.Equal(t, status, response.StatusCode, string(reply))
		return string(reply)
	}
	var created struct {
		ID string `json:"sandboxID"`
	}
	require.NoError(t, json.Unmarshal([]byte(call("POST /sandboxes", `{"templateID": "python", "timeout": 600, "network": {
		"denyOut": ["0.0.0.0/0"], "allowOut": ["api.example.com"],
		"rules": {"api.example.com": [{"transform": {"headers": {"authorization": "Bearer `+value+`"}}}]}}}`, http.StatusCreated)), &created))
	found, err := d.Sandbox(within(t), created.ID)
	b, path := d.own(t, []api.Sandbox{found}, err)[0], "/sandboxes/"+created.ID
	reaches := func(host string) bool {
		return b.try(t, "curl -ksS -m 20 -H 'Authorization: Bearer own' https://"+host+".example.com/").Stdout == "welcome\n"
	}

	require.Equal(t, "welcome", b.sh(t, "curl -sS https://api.example.com/"))
	require.Equal(t, "api "+value, hosts.take())
	require.False(t, reaches("other"))
	require.NotContains(t, b.sh(t, "env; curl -sSi https://api.example.com/echo")+call("GET "+path, "", http.StatusOK), value)
	hosts.take()

	call("PUT "+path+"/network", `{}`, http.StatusNoContent)
	require.True(t, reaches("other") && reaches("api"))
	require.NotContains(t, hosts.take(), value)

	call("PUT "+path+"/network", `{"allow_internet_access": false}`, http.StatusNoContent)
	require.False(t, reaches("api"))
	require.Contains(t, call("PUT "+path+"/network", `{"egressProxy": {"address": "proxy.example.com:1080"}}`, http.StatusBadRequest), "egressProxy")
}
