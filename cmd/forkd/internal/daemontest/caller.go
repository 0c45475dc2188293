package daemontest

import (
	"bufio"
	"encoding/json"
	"io"
	"net/http"
	"strings"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

// Caller is the Go client with one token, and shortcuts that fail the test on an error.
type Caller struct {
	*client.Client
	Token string

	daemon *Daemon
}

// As returns the caller that has a token.
func (d *Daemon) As(token string) *Caller {
	c, err := client.New("http://"+d.address, token)
	require.NoError(d.t, err)
	return &Caller{c, token, d}
}

// Start spawns one child of Base. It takes at most one set of options.
func (c *Caller) Start(options ...api.ChildOptions) Box {
	c.daemon.t.Helper()
	return c.StartFrom(Base, options...)
}

// StartFrom is Start for any snapshot.
func (c *Caller) StartFrom(tag string, options ...api.ChildOptions) Box {
	c.daemon.t.Helper()
	return c.Boxes(c.Spawn(c.daemon.t.Context(), api.SpawnRequest{SnapshotTag: tag, ChildOptions: append(options, api.ChildOptions{})[0]}))[0]
}

// Boxes takes the results of Spawn, Fork or Sandboxes.
func (c *Caller) Boxes(sandboxes []api.Sandbox, err error) (boxes []Box) {
	c.daemon.t.Helper()
	require.NoError(c.daemon.t, err)
	for _, each := range sandboxes {
		boxes = append(boxes, Box{each, c})
	}
	return boxes
}

// Box finds a sandbox by its id.
func (c *Caller) Box(id string) Box {
	c.daemon.t.Helper()
	return Box{Box{api.Sandbox{ID: id}, c}.Info(), c}
}

// Reply is a whole HTTP response.
type Reply struct {
	Status int
	Header http.Header
	Body   string

	daemon *Daemon
}

// Decode reads the body as JSON.
func (r Reply) Decode(into any) {
	r.daemon.t.Helper()
	require.NoError(r.daemon.t, json.Unmarshal([]byte(r.Body), into), "%d %s", r.Status, r.Body)
}

// Failure reads the body as a refusal.
func (r Reply) Failure() (failure api.Error) {
	r.daemon.t.Helper()
	r.Decode(&failure)
	return failure
}

// header takes names and values in turn. An empty value removes a header, such as the token's.
func (c *Caller) header(pairs []string) http.Header {
	header := http.Header{"Authorization": {"Bearer " + c.Token}}
	for ; len(pairs) > 0; pairs = pairs[2:] {
		if header.Set(pairs[0], pairs[1]); pairs[1] == "" {
			header.Del(pairs[0])
		}
	}
	return header
}

// Do sends a request as it is, with the token and with more headers as names and values in turn.
func (c *Caller) Do(method, path, body string, headers ...string) Reply {
	t := c.daemon.t
	t.Helper()
	request, err := http.NewRequest(method, c.URL()+path, strings.NewReader(body))
	require.NoError(t, err)
	request.Header = c.header(headers)
	request.Host = request.Header.Get("Host")
	return c.Send(request)
}

// Send adds nothing to a request, and gives it a connection of its own.
func (c *Caller) Send(request *http.Request) Reply {
	t := c.daemon.t
	t.Helper()
	request.Close = true
	conn, err := c.daemon.Connect(request.Context(), "tcp", c.daemon.address)
	require.NoError(t, err)
	defer conn.Close()
	go func() { _ = request.Write(conn) }() // the daemon may answer and hang up before it has read the body
	response, err := http.ReadResponse(bufio.NewReader(conn), request)
	require.NoError(t, err)
	defer response.Body.Close()
	return c.reply(response)
}

func (c *Caller) reply(response *http.Response) Reply {
	body, err := io.ReadAll(response.Body)
	require.NoError(c.daemon.t, err)
	return Reply{response.StatusCode, response.Header, string(body), c.daemon}
}

// Websocket opens one, which is closed with the test. It is nil if the reply is a refusal. Headers are as in Do.
func (c *Caller) Websocket(path string, headers ...string) (*websocket.Conn, Reply) {
	t := c.daemon.t
	t.Helper()
	conn, response, err := (&websocket.Dialer{NetDialContext: c.daemon.Connect}).Dial("ws://"+c.daemon.address+path, c.header(headers))
	require.NotNil(t, response, "%v", err)
	defer response.Body.Close()
	if conn != nil {
		t.Cleanup(func() { conn.Close() })
	}
	return conn, c.reply(response)
}
