package guesttest

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"

	"github.com/forkd/forkd/core/guest/wire"
)

// listen is "echo-server PORT", which sends back what it gets, and "http-server PORT", which serves the guest's files.
func listen(c *Call) int {
	port, err := strconv.Atoi(c.Arg(0))
	if err != nil {
		return c.Fail(err)
	}
	c.job.Program.Port, c.job.Program.Server = port, c.name
	return Blocked
}

func (g *Guest) stepTunnel(j *job) {
	port := int(j.Start.GetConnect())
	at := slices.IndexFunc(g.kernel.Jobs, func(server *job) bool { return server.Exit == nil && port != 0 && server.Program.Port == port })
	switch {
	case port == 0 && g.world.Outside != nil:
		g.serveOnce(j, g.world.Outside)
	case port == 0:
		g.finish(j, &wire.Exit{Code: 1, Failure: "connecting to " + j.Start.GetDial() + ": connection refused"})
	case at < 0:
		g.finish(j, &wire.Exit{Code: 1, Failure: fmt.Sprintf("nothing listens on port %d of the guest", port)})
	case g.kernel.Jobs[at].Program.Server == "http-server":
		g.serveOnce(j, http.HandlerFunc(g.serveFile))
	default:
		_, _ = j.Write(j.Input)
		if j.Input = nil; j.InputClosed {
			g.finish(j, &wire.Exit{})
		}
	}
}

// serveOnce answers one request once it is whole, and hangs up.
func (g *Guest) serveOnce(j *job, handler http.Handler) {
	var body []byte
	request, err := http.ReadRequest(bufio.NewReader(bytes.NewReader(j.Input)))
	if err == nil {
		body, err = io.ReadAll(request.Body)
	}
	if err == nil {
		request.Body = io.NopCloser(bytes.NewReader(body))
		recorder := httptest.NewRecorder()
		handler.ServeHTTP(recorder, request)
		response := recorder.Result()
		defer response.Body.Close()
		response.Close = true
		_ = response.Write(j)
	}
	if err == nil || j.InputClosed {
		g.finish(j, &wire.Exit{})
	}
}

func (g *Guest) serveFile(w http.ResponseWriter, r *http.Request) {
	data, err := g.files.read(r.URL.Path)
	if err != nil {
		w.WriteHeader(http.StatusNotFound)
	}
	_, _ = w.Write(data)
}
