package e2e

import (
	"bytes"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/image/oci/ocitest"
)

// victimName is that of the victim's snapshot, workspace and all else that has one.
const victimName = "victims"

// routeCase is a good request for one route, aimed at the victim's objects, and what another tenant gets for it.
type routeCase struct {
	// In body and want, {id}, {name} and {upload} stand for the victim's.
	query, body string
	// status is 0 for any refusal, where that depends on the host.
	status int
	// want is part of the reply. Apart from it, the reply may not name anything of the victim's.
	want string
}

func ofSandbox(query, body string) routeCase {
	return routeCase{query, body, 404, "sandbox {id} not found"}
}

func ofNamed(kind, query, body string) routeCase {
	return routeCase{query, body, 404, kind + " {name} not found"}
}

var (
	adminOnly = routeCase{status: 403, want: "for the administrator alone"}
	ownView   = routeCase{status: 200}
)

// routeCases must have every route that /openapi.json lists. Those that are websockets there are called as such.
var routeCases = map[string]routeCase{
	"GET /healthz":         ownView,
	"GET /version":         ownView,
	"GET /openapi.json":    ownView,
	"GET /v1/capacity":     {status: 200, want: `"name":"intruder"`},
	"GET /v1/events":       {status: 101},
	"GET /metrics":         adminOnly,
	"POST /v1/daemon/stop": adminOnly,
	"POST /v1/uploads":     {body: "no tar", status: 400, want: "not a whole tar"},

	"POST /v1/uploads/ignored": {body: `{"file":"LmVudg==","paths":["a",".env"]}`, status: 200, want: "[false,true]"},
	"POST /v1/dashboard/links": {status: 201, want: "/ui/#ticket="},

	"POST /v1/snapshots/{tag}/push": adminOnly,
	"POST /v1/snapshots/pull":       adminOnly,

	"GET /v1/nodes":         adminOnly,
	"POST /v1/daemon/drain": adminOnly,

	"GET /v1/pools":       adminOnly,
	"PUT /v1/pools/{tag}": adminOnly,

	"GET /v1/tenants":                             adminOnly,
	"POST /v1/tenants":                            adminOnly,
	"GET /v1/tenants/{name}":                      adminOnly,
	"PATCH /v1/tenants/{name}":                    adminOnly,
	"DELETE /v1/tenants/{name}":                   adminOnly,
	"POST /v1/tenants/{name}/tokens":              adminOnly,
	"DELETE /v1/tenants/{name}/tokens/{token_id}": adminOnly,

	"GET /v1/snapshots":                ownView,
	"POST /v1/snapshots":               {body: `{"tag":"new","from":"python","copy":[{"upload":"{upload}","to":"/"}]}`, status: 404, want: "upload {upload} not found"},
	"DELETE /v1/snapshots":             {query: "label=whose=theirs", status: 200, want: "[]"},
	"POST /v1/snapshots/unpack":        {body: "no pack", want: "pack"},
	"PATCH /v1/snapshots/{tag}":        adminOnly,
	"DELETE /v1/snapshots/{tag}":       ofNamed("snapshot", "force=true", ""),
	"GET /v1/snapshots/{tag}/info":     ofNamed("snapshot", "", ""),
	"GET /v1/snapshots/{tag}/pack":     ofNamed("snapshot", "", ""),
	"POST /v1/snapshots/{tag}/compact": ofNamed("snapshot", "", `{"to":"copy"}`),
	"GET /v1/snapshots/{tag}/log":      {status: 404, want: "no build of {name}"},

	"GET /v1/workspaces":                 ownView,
	"POST /v1/workspaces":                ofNamed("snapshot", "", `{"name":"new","snapshot_tag":"{name}"}`),
	"GET /v1/workspaces/{name}":          ofNamed("workspace", "", ""),
	"DELETE /v1/workspaces/{name}":       ofNamed("workspace", "", ""),
	"POST /v1/workspaces/{name}/suspend": ofNamed("workspace", "", ""),
	"POST /v1/workspaces/{name}/resume":  ofNamed("workspace", "", ""),

	"GET /v1/volumes":                     ownView,
	"POST /v1/volumes":                    {body: `{"name":"../{name}"}`, status: 400, want: `../{name}\" is not`},
	"GET /v1/volumes/{name}":              ofNamed("volume", "", ""),
	"DELETE /v1/volumes/{name}":           ofNamed("volume", "", ""),
	"POST /v1/volumes/{name}/clone":       ofNamed("volume", "", `{"name":"copy"}`),
	"GET /v1/volumes/{name}/files":        ofNamed("volume", "path=private", ""),
	"PUT /v1/volumes/{name}/files":        ofNamed("volume", "path=new", "text"),
	"DELETE /v1/volumes/{name}/files":     ofNamed("volume", "path=private", ""),
	"GET /v1/volumes/{name}/files/list":   ofNamed("volume", "path=/", ""),
	"GET /v1/volumes/{name}/files/stat":   ofNamed("volume", "path=/", ""),
	"POST /v1/volumes/{name}/files/move":  ofNamed("volume", "", `{"from":"private","to":"moved"}`),
	"POST /v1/volumes/{name}/files/mkdir": ofNamed("volume", "", `{"path":"made"}`),
	"GET /v1/volumes/{name}/archive":      ofNamed("volume", "path=/", ""),
	"PUT /v1/volumes/{name}/archive":      ofNamed("volume", "path=/new", strings.Repeat("\x00", 1024)),

	"GET /v1/sandboxes":                      ownView,
	"POST /v1/sandboxes":                     ofNamed("snapshot", "", `{"snapshot_tag":"{name}"}`),
	"POST /v1/sandboxes/renew":               {body: `{"ids":["{id}"]}`, status: 200, want: `"missing":["{id}"]`},
	"GET /v1/sandboxes/{id}":                 ofSandbox("", ""),
	"PATCH /v1/sandboxes/{id}":               ofSandbox("", `{"ttl_secs":0.001}`),
	"DELETE /v1/sandboxes/{id}":              ofSandbox("", ""),
	"POST /v1/sandboxes/{id}/exec":           ofSandbox("", `{"args":["true"]}`),
	"POST /v1/sandboxes/{id}/eval":           ofSandbox("", `{"code":"del kept"}`),
	"POST /v1/sandboxes/{id}/ping":           ofSandbox("", ""),
	"POST /v1/sandboxes/{id}/branch":         ofSandbox("", ""),
	"POST /v1/sandboxes/{id}/fork":           ofSandbox("", ""),
	"POST /v1/sandboxes/{id}/rollback":       ofSandbox("", `{"tag":"python"}`),
	"POST /v1/sandboxes/{id}/adopt":          ofSandbox("", `{"from":"{id}"}`),
	"GET /v1/sandboxes/{id}/history":         ofSandbox("", ""),
	"POST /v1/sandboxes/{id}/undo":           ofSandbox("", ""),
	"GET /v1/sandboxes/{id}/diff":            ofSandbox("", ""),
	"POST /v1/sandboxes/{id}/merge":          ofSandbox("", `{"from":"{id}"}`),
	"GET /v1/sandboxes/{id}/outbox":          ofSandbox("", ""),
	"POST /v1/sandboxes/{id}/outbox/release": ofSandbox("", ""),
	"POST /v1/sandboxes/{id}/pause":          ofSandbox("", ""),
	"POST /v1/sandboxes/{id}/resume":         ofSandbox("", ""),
	"POST /v1/sandboxes/{id}/restart":        ofSandbox("", ""),
	"GET /v1/sandboxes/{id}/stream":          ofSandbox("", ""),
	"GET /v1/sandboxes/{id}/network/denials": ofSandbox("", ""),

	"GET /v1/sandboxes/{id}/files":        ofSandbox("path=/etc/hostname", ""),
	"PUT /v1/sandboxes/{id}/files":        ofSandbox("path=/tmp/new", "text"),
	"DELETE /v1/sandboxes/{id}/files":     ofSandbox("path=/tmp", ""),
	"GET /v1/sandboxes/{id}/files/list":   ofSandbox("path=/", ""),
	"GET /v1/sandboxes/{id}/files/stat":   ofSandbox("path=/", ""),
	"GET /v1/sandboxes/{id}/files/watch":  ofSandbox("path=/", ""),
	"POST /v1/sandboxes/{id}/files/move":  ofSandbox("", `{"from":"/srv","to":"/moved"}`),
	"POST /v1/sandboxes/{id}/files/mkdir": ofSandbox("", `{"path":"/made"}`),
	"GET /v1/sandboxes/{id}/archive":      ofSandbox("path=/srv", ""),
	"PUT /v1/sandboxes/{id}/archive":      ofSandbox("path=/srv", strings.Repeat("\x00", 1024)),

	"GET /v1/sandboxes/{id}/processes":                   ofSandbox("", ""),
	"POST /v1/sandboxes/{id}/processes":                  ofSandbox("", `{"args":["true"]}`),
	"GET /v1/sandboxes/{id}/processes/{process}":         ofSandbox("", ""),
	"DELETE /v1/sandboxes/{id}/processes/{process}":      ofSandbox("", ""),
	"POST /v1/sandboxes/{id}/processes/{process}/input":  ofSandbox("", `{"close":true}`),
	"POST /v1/sandboxes/{id}/processes/{process}/signal": ofSandbox("", `{"signal":"KILL"}`),
	"POST /v1/sandboxes/{id}/processes/{process}/resize": ofSandbox("", `{"cols":1,"rows":1}`),

	"GET /v1/sandboxes/{id}/ports":                     ofSandbox("", ""),
	"POST /v1/sandboxes/{id}/ports":                    ofSandbox("", `{"port":81}`),
	"DELETE /v1/sandboxes/{id}/ports":                  ofSandbox("port=80", ""),
	"DELETE /v1/sandboxes/{id}/ports/{port}":           ofSandbox("", ""),
	"GET /v1/sandboxes/{id}/ports/{port}/connect":      ofSandbox("", ""),
	"GET /v1/sandboxes/{id}/ports/{port}/proxy/{path}": ofSandbox("", ""),
}

// furnish gives the victim one of everything, and returns its sandbox and what fills in the routes.
func furnish(t *testing.T, victim *daemon) (box, *strings.Replacer) {
	ctx := within(t)
	workspace, err := victim.CreateWorkspace(ctx, api.WorkspaceRequest{Name: victimName, SnapshotTag: "python"})
	require.NoError(t, err)
	b := box{api.Sandbox{ID: workspace.LiveSandboxID}, victim}
	b.eval(t, "kept = 1")
	b.branchWith(t, api.BranchRequest{Tag: victimName, Labels: map[string]string{"whose": "theirs"}})
	process, err := victim.StartProcess(ctx, b.ID, api.ProcessRequest{Args: []string{"cat"}, Stdin: true})
	require.NoError(t, err)
	_, err = victim.Publish(ctx, b.ID, api.PortRequest{Port: 80})
	require.NoError(t, err)
	upload, err := victim.Upload(ctx, bytes.NewReader(ocitest.Tar(t, ocitest.File("private", "text"))))
	require.NoError(t, err)
	_, err = victim.CreateVolume(ctx, victimName)
	require.NoError(t, err)
	require.NoError(t, victim.VolumeFiles(victimName).Write(ctx, "private", 0, strings.NewReader("text")))
	return b, strings.NewReplacer("{id}", b.ID, "{tag}", victimName, "{name}", victimName, "{process}", process.ID, "{port}", "80",
		"{path}", "page", "{token_id}", "tok-0", "{upload}", upload)
}

// routes returns all that the daemon serves, and whether each is a websocket.
func (d *daemon) routes(t *testing.T) map[string]bool {
	_, reply := d.request(t, d.token(), "GET /openapi.json", nil)
	var document struct {
		Paths map[string]map[string]struct{ Responses map[string]any }
	}
	require.NoError(t, json.Unmarshal([]byte(reply), &document))
	routes := map[string]bool{"GET /openapi.json": false}
	for path, methods := range document.Paths {
		for method, operation := range methods {
			routes[strings.ToUpper(method)+" "+path] = operation.Responses["101"] != nil
		}
	}
	return routes
}

func walkEveryRoute(t *testing.T, d *daemon) {
	victim, intruder := d.newTenant(t, victimName, api.Quota{}), d.newTenant(t, "intruder", api.Quota{})
	b, fill := furnish(t, victim)
	belongings := func() (all []string) {
		for _, path := range []string{"/v1/snapshots", "/v1/volumes/" + victimName + "/files/list?path=/", "/v1/workspaces", "/v1/sandboxes/" + b.ID + "/ports", "/v1/sandboxes/" + b.ID + "/processes"} {
			_, reply := d.request(t, victim.token(), "GET "+path, nil)
			all = append(all, reply)
		}
		return all
	}
	before, routes := belongings(), d.routes(t)
	require.ElementsMatch(t, slices.Collect(maps.Keys(routes)), slices.Collect(maps.Keys(routeCases)), "each route needs a row in routeCases")

	for route, c := range routeCases {
		call := fill.Replace(route) + "?" + c.query
		response, reply := d.request(t, intruder.token(), call, strings.NewReader(fill.Replace(c.body)))
		for _, token := range []string{"", victim.token() + "x", d.token()[1:]} {
			if refusal, _ := d.request(t, token, call, strings.NewReader(fill.Replace(c.body))); route != "GET /healthz" {
				assert.Equal(t, http.StatusUnauthorized, refusal.StatusCode, route)
			}
		}
		if routes[route] {
			walkWebsocket(t, d, strings.TrimPrefix(call, "GET "), map[string]int{"": 401, victim.token() + "x": 401, intruder.token(): c.status})
			continue
		}
		assert.True(t, c.status == response.StatusCode || (c.status == 0 && response.StatusCode/100 == 4), "%s: %d %s", route, response.StatusCode, reply)
		assert.Contains(t, reply, fill.Replace(c.want), route)
		if c.want != "" {
			reply = strings.ReplaceAll(reply, fill.Replace(c.want), "")
		}
		assert.NotContains(t, reply, b.ID, route)
		assert.NotContains(t, reply, victimName, route)
	}
	require.Equal(t, before, belongings())
	require.Equal(t, "1", b.eval(t, "kept"))
	walkWebsocket(t, d, "/v1/sandboxes/"+b.ID+"/stream", map[string]int{victim.token(): 101})
}

// walkWebsocket offers each token both ways: as a header, and as a browser does.
func walkWebsocket(t *testing.T, d *daemon, path string, statuses map[string]int) {
	for token, wanted := range statuses {
		for _, header := range []http.Header{{"Authorization": {"Bearer " + token}}, {"Sec-Websocket-Protocol": {api.Subprotocol + ", " + api.TokenSubprotocol + token}}} {
			_, status := d.handshake(t, path, header)
			assert.Equal(t, wanted, status, path)
		}
	}
}
