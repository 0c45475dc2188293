package rest

import (
	"net/http"
	"strings"

	"github.com/forkd/forkd/core/sandbox/history"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/e2b"
	"github.com/forkd/forkd/bridge/internal/forward"
	"github.com/forkd/forkd/bridge/internal/guestproxy"
	"github.com/forkd/forkd/bridge/web"
	"github.com/forkd/forkd/core/tenant"
)

// routed sends each request to the node of a cluster that must answer it. That node checks and audits it as any other.
func (s *server) routed(here http.Handler, foreign *e2b.Bridge) http.Handler {
	if s.Engine.Cluster == nil {
		return here
	}
	return &forward.Router{
		Cluster: s.Engine.Cluster, Here: here, HangUpAfter: hangUpAfter,
		Aim: func(r *http.Request) forward.Aim { return s.aim(r, foreign) },
		Fail: func(w http.ResponseWriter, r *http.Request, err error) {
			if foreign.Owns(r) {
				e2b.WriteError(w, r, err)
			} else {
				writeError(w, toAPI(err))
			}
		},
		Break: func(w http.ResponseWriter, r *http.Request) {
			if foreign.Owns(r) {
				e2b.Reset(http.NewResponseController(w))
			}
		},
	}
}

// identify is authenticate without entering.
func (g *guard) identify(token string) (caller string, known bool) {
	if g.isAdmins(token) {
		return tenant.Admin, true
	}
	session, known := g.tenants.Enter(token)
	if known {
		session.Leave()
	}
	return session.Tenant, known
}

func (s *server) aim(r *http.Request, foreign *e2b.Bridge) forward.Aim {
	token, _ := tokenOf(r)
	if id, isTraffic := foreign.SandboxOf(r); isTraffic {
		return forward.Aim{Sandbox: id}
	} else if _, id := guestproxy.Site(r.Host, s.Engine.Config.ProxyDomain); id != "" {
		return forward.Aim{Sandbox: id}
	} else if foreign.Owns(r) {
		token = e2b.TokenOf(r)
	} else if r.URL.Path == web.Path+"session" {
		return forward.Aim{Topic: "tickets"}
	}
	caller, known := s.guard.identify(token)
	if !known {
		return forward.Aim{}
	}
	path := strings.TrimPrefix(strings.TrimPrefix(r.URL.Path, "/v1"), "/v2")
	kind, rest, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	name, verb, _ := strings.Cut(rest, "/")
	switch key := r.Header.Get(api.IdempotencyKey); {
	case kind == "sandboxes" && name != "":
		return forward.Aim{Sandbox: name}
	case kind == "snapshots" && history.OwnerOfCheckpoint(name) != "":
		return forward.Aim{Sandbox: history.OwnerOfCheckpoint(name)}
	case kind == "volumes" || kind == "workspaces":
		return forward.Aim{Home: &caller, Settle: r.Method == http.MethodPost && name == ""}
	// An upload, its build, that build's log and its place in the list are all on one node.
	case kind == "uploads" || (kind == "snapshots" && (name == "" || verb == "log" || r.Method == http.MethodDelete)):
		return forward.Aim{Topic: "builds " + caller}
	case kind == "dashboard":
		return forward.Aim{Topic: "tickets"}
	// A call that is sent again may come to another node, and only the first knows its key.
	case key != "" && (kind == "sandboxes" || kind == "tenants"):
		return forward.Aim{Topic: "call " + key}
	}
	return forward.Aim{}
}
