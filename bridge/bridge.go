// Package bridge puts the REST API, its websockets, E2B's interface and the dashboard on one port.
package bridge

import (
	"net/http"

	"github.com/forkd/forkd/bridge/e2b"
	"github.com/forkd/forkd/bridge/rest"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/bridge/web"
)

type protocols struct {
	*server.Server
	rest, dashboard http.Handler
	e2b             *e2b.Bridge
}

// Handler returns all that the daemon serves.
func Handler(options server.Options) http.Handler {
	s, tickets := server.New(options), &web.Tickets{}
	p := protocols{s, rest.Handler(s, tickets), web.Handler(tickets), e2b.New(s)}
	if c := s.Engine.Cluster; c != nil {
		return &server.Router{Cluster: c, Here: p, Peers: &c.Peers.Routes, Target: p.target, Fail: p.fail, Break: p.breakOff}
	}
	return p
}

func (p protocols) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch port, id := p.Site(r); {
	case p.e2b.Owns(r):
		p.Audit(w, r, p.e2b)
	case id != "":
		rest.ServeSite(p.Server, w, r, id, port)
	case web.Owns(r):
		servePublic(w, r, p.dashboard)
	case r.URL.Path == rest.HealthPath:
		servePublic(w, r, p.rest)
	default:
		p.Audit(w, r, p.rest)
	}
}

// servePublic is for what needs no token, takes no body and does not reach core.
func servePublic(w http.ResponseWriter, r *http.Request, handler http.Handler) {
	if r.ContentLength != 0 {
		server.HangUpAfter(w)
	}
	handler.ServeHTTP(w, r)
}

func (p protocols) target(r *http.Request) server.Target {
	if id, isTraffic := p.e2b.SandboxOf(r); isTraffic {
		return server.Target{Sandbox: id}
	} else if _, id := p.Site(r); id != "" {
		return server.Target{Sandbox: id}
	} else if p.e2b.Owns(r) {
		return p.TargetOf(r, e2b.TokenOf(r))
	} else if r.URL.Path == web.Path+"session" {
		return server.Target{Topic: server.TicketTopic}
	}
	token, _ := server.BearerToken(r)
	return p.TargetOf(r, token)
}

func (p protocols) fail(w http.ResponseWriter, r *http.Request, err error) {
	if p.e2b.Owns(r) {
		e2b.WriteError(w, r, err)
	} else {
		server.WriteError(w, err)
	}
}

func (p protocols) breakOff(w http.ResponseWriter, r *http.Request) {
	if p.e2b.Owns(r) {
		e2b.Reset(http.NewResponseController(w))
	}
}
