package integration

import (
	"bytes"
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
	"GET /v1/daemon/log":   adminOnly,
	"POST /v1/uploads":     {body: "no tar", status: 400, want: "not a whole tar"},

	"POST /v1/uploads/ignored": {body: `{"file":"LmVudg==","paths":["a",".env"]}`, status: 200, want: "[false,true]"},
	"POST /v1/dashboard/links": {status: 201, want: "/ui/#ticket="},

	"POST /v1/snapshots/{tag}/push": adminOnly,
	"POST /v1/snapshots/pull":       adminOnly,

	"GET /v1/usage":  adminOnly,
	"POST /v1/prune": adminOnly,
	"POST /v1/gc":    adminOnly,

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
	"GET /v1/sandboxes/{id}/console":         ofSandbox("", ""),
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
func furnish(t *testing.T, victim *caller) (box, *strings.Replacer) {
	ctx := t.Context()
	workspace, err := victim.CreateWorkspace(ctx, api.WorkspaceRequest{Name: victimName, SnapshotTag: base})
	require.NoError(t, err)
	b := victim.Box(workspace.LiveSandboxID)
	b.Eval("kept = 1")
	require.NoError(t, failure(victim.Branch(ctx, b.ID, api.BranchRequest{Tag: victimName, Labels: map[string]string{"whose": "theirs"}})))
	process, err := victim.StartProcess(ctx, b.ID, api.ProcessRequest{Args: []string{"cat"}, Stdin: true})
	require.NoError(t, err)
	upload, err := victim.Upload(ctx, bytes.NewReader(ocitest.Tar(t, ocitest.File("private", "text"))))
	require.NoError(t, err)
	require.NoError(t, failure(victim.CreateVolume(ctx, victimName)))
	require.NoError(t, victim.VolumeFiles(victimName).Write(ctx, "private", 0, strings.NewReader("text")))
	return b, strings.NewReplacer("{id}", b.ID, "{tag}", victimName, "{name}", victimName, "{process}", process.ID, "{port}", "80",
		"{path}", "page", "{token_id}", "tok-0", "{upload}", upload)
}

// routes returns all that the daemon serves, and whether each is a websocket.
func routes(d *daemon) map[string]bool {
	var document struct {
		Paths map[string]map[string]struct{ Responses map[string]any }
	}
	send(d.Caller, "GET /openapi.json", "").Decode(&document)
	found := map[string]bool{"GET /openapi.json": false}
	for path, methods := range document.Paths {
		for method, operation := range methods {
			found[strings.ToUpper(method)+" "+path] = operation.Responses["101"] != nil
		}
	}
	return found
}

func TestEveryRouteButHealthNeedsTheToken(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		all := routes(d)
		require.Contains(t, all, "POST /v1/sandboxes/{id}/exec")
		for route := range all {
			for header, cause := range map[string]string{"": "token is required", "Bearer " + d.Token + "x": "token is wrong", "Bearer " + d.Token[1:]: "token is wrong"} {
				if reply := send(d.Caller, route, "", "Authorization", header); route == "GET /healthz" {
					assert.JSONEq(t, `{"ok":true}`, reply.Body)
				} else if assert.Equal(t, http.StatusUnauthorized, reply.Status, route) {
					assert.Contains(t, reply.Body, cause)
				}
			}
		}
	})
}

func TestNoRouteShowsOrChangesAnotherTenantsObjects(t *testing.T) {
	run(t, func(t *testing.T, d *daemon) {
		victim, intruder := d.NewTenant(victimName, api.Quota{}), d.NewTenant("intruder", api.Quota{})
		b, fill := furnish(t, victim)
		require.NoError(t, failure(victim.Publish(t.Context(), b.ID, api.PortRequest{Port: 80})))
		belongings := func() (all []string) {
			for _, path := range []string{"snapshots", "volumes/{name}/files/list?path=/", "workspaces", "sandboxes/{id}/ports", "sandboxes/{id}/processes"} {
				all = append(all, send(victim, fill.Replace("GET /v1/"+path), "").Body)
			}
			return all
		}
		// A token is offered both ways: as a header, and as a browser does.
		assertHandshake := func(path, token string, status int) {
			_, byHeader := d.As(token).Websocket(path)
			_, byProtocol := d.Websocket(path, "Authorization", "", "Sec-Websocket-Protocol", api.Subprotocol+", "+api.TokenSubprotocol+token)
			assert.Equal(t, []int{status, status}, []int{byHeader.Status, byProtocol.Status}, path)
		}
		before, all := belongings(), routes(d)
		require.ElementsMatch(t, slices.Collect(maps.Keys(all)), slices.Collect(maps.Keys(routeCases)), "each route needs a row in routeCases")
		for route, c := range routeCases {
			call := fill.Replace(route) + "?" + c.query
			if route != "GET /healthz" {
				assert.Equal(t, http.StatusUnauthorized, send(d.As(victim.Token+"x"), call, fill.Replace(c.body)).Status, route)
			}
			if all[route] {
				for token, status := range map[string]int{"": 401, victim.Token + "x": 401, intruder.Token: c.status} {
					assertHandshake(strings.TrimPrefix(call, "GET "), token, status)
				}
				continue
			}
			reply := send(intruder, call, fill.Replace(c.body))
			assert.True(t, c.status == reply.Status || (c.status == 0 && reply.Status/100 == 4), "%s: %d %s", route, reply.Status, reply.Body)
			assert.Contains(t, reply.Body, fill.Replace(c.want), route)
			rest := strings.ReplaceAll(reply.Body, fill.Replace(c.want), "")
			assert.NotContains(t, rest, b.ID, route)
			assert.NotContains(t, rest, victimName, route)
		}
		assert.Equal(t, before, belongings())
		assert.Equal(t, "1", b.Eval("kept"))
		assertHandshake("/v1/sandboxes/"+b.ID+"/stream", victim.Token, http.StatusSwitchingProtocols)
	})
}
