package rest

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/gorilla/websocket"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/audit"
)

// revocationGrace is how long a call whose token was revoked has to say so.
const revocationGrace = time.Second

type sessionKey struct{}

// adminOnly refuses the route to tenants, before their request is read.
func (r route) adminOnly(s *server) route { return r.with(s, isAdminOnly) }

// authenticate returns the request with its caller in the context. Call leave when it has been answered.
func (g *guard) authenticate(w http.ResponseWriter, r *http.Request) (known *http.Request, leave func(), err error) {
	token, found := tokenOf(r)
	if !found {
		return nil, nil, errdefs.Unauthorized.Errorf("a token is required: send \"Authorization: Bearer TOKEN\", with the token from the daemon's data directory")
	}
	return g.ByToken(w, r, token)
}

// ByToken is authenticate for a token that came in any way.
func (g *guard) ByToken(w http.ResponseWriter, r *http.Request, token string) (known *http.Request, leave func(), err error) {
	if g.isAdmins(token) {
		return g.ByTokenID(w, r, "")
	}
	session, found := g.tenants.Enter(token)
	return g.admit(w, r, session, found)
}

func (g *guard) isAdmins(token string) bool {
	given := sha256.Sum256([]byte(token))
	return subtle.ConstantTimeCompare(given[:], g.tokenHash[:]) == 1
}

// ByTokenID is for a caller who has proved a right that comes from a token. The administrator's has no id.
func (g *guard) ByTokenID(w http.ResponseWriter, r *http.Request, id string) (known *http.Request, leave func(), err error) {
	if id == "" {
		audit.Of(r.Context()).Role = "admin"
		return r, func() {}, nil
	}
	session, found := g.tenants.EnterByID(id)
	return g.admit(w, r, session, found)
}

// HangUpAfter is hangUpAfter, for another bridge.
func (*guard) HangUpAfter(w http.ResponseWriter) { hangUpAfter(w) }

func (g *guard) admit(w http.ResponseWriter, r *http.Request, session tenant.Session, found bool) (known *http.Request, leave func(), err error) {
	entry := audit.Of(r.Context())
	if !found {
		return nil, nil, errdefs.Unauthorized.Errorf("the token is wrong: FORKD_TOKEN must match the file \"token\" in the daemon's data directory, or be a tenant's that was not revoked")
	}
	entry.Role, entry.Tenant, entry.TokenID = "tenant", session.Tenant, session.TokenID
	if err := g.open.add(session.Tenant); err != nil {
		session.Leave()
		return nil, nil, err
	}
	ctx, cancel := session.Bind(context.WithValue(r.Context(), sessionKey{}, session))
	// A client that stalls must not outlast its token.
	cut := make(chan struct{})
	keep := context.AfterFunc(session.Valid, func() {
		defer close(cut)
		controller, deadline := http.NewResponseController(w), time.Now().Add(revocationGrace)
		_, _ = controller.SetReadDeadline(deadline), controller.SetWriteDeadline(deadline)
	})
	return r.WithContext(ctx), func() {
		if !keep() {
			<-cut
		}
		cancel()
		g.open.remove(session.Tenant)
		session.Leave()
	}, nil
}

// openCalls counts each tenant's calls and websockets, so that none can use up the daemon's descriptors.
type openCalls struct {
	limit    int
	mu       sync.Mutex
	byTenant map[string]int
}

func (o *openCalls) add(name string) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.byTenant[name] >= o.limit {
		return errdefs.OverQuota.Errorf("tenant %s has %d calls under way, which is the most (limits.open_calls)", name, o.limit)
	}
	o.byTenant[name]++
	return nil
}

func (o *openCalls) remove(name string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.byTenant[name]--; o.byTenant[name] == 0 {
		delete(o.byTenant, name)
	}
}

func tokenOf(r *http.Request) (token string, found bool) {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	for _, offered := range websocket.Subprotocols(r) { // a browser can set no other header of a websocket
		if rest, found := strings.CutPrefix(offered, api.TokenSubprotocol); found {
			scheme, token = "Bearer", rest
		}
	}
	return strings.TrimSpace(token), strings.EqualFold(scheme, "Bearer")
}

// lifetimeFor is the daemon's lifetime, for work that is done for a request's caller and ends with its token.
func (s *server) lifetimeFor(r *http.Request) (context.Context, context.CancelFunc) {
	if session, ok := r.Context().Value(sessionKey{}).(tenant.Session); ok {
		return session.Bind(s.Lifetime)
	}
	return s.Lifetime, func() {}
}
