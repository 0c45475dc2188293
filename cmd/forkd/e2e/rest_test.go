package e2e

import (
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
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
