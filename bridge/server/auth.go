package server

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"net/url"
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

// Authenticate returns the request with the token's caller in the context. Call leave when it has been answered.
func (s *Server) Authenticate(w http.ResponseWriter, r *http.Request, token string) (known *http.Request, leave func(), err error) {
	if s.isAdmin(token) {
		return s.AuthenticateID(w, r, "")
	}
	session, found := s.Engine.Tenants.Enter(token)
	return s.admit(w, r, session, found)
}

func (s *Server) isAdmin(token string) bool {
	given := sha256.Sum256([]byte(token))
	return subtle.ConstantTimeCompare(given[:], s.adminHash[:]) == 1
}

// AuthenticateID is for a caller who has proved a right that comes from a token. The administrator's has no id.
func (s *Server) AuthenticateID(w http.ResponseWriter, r *http.Request, id string) (known *http.Request, leave func(), err error) {
	if id == "" {
		audit.Of(r.Context()).Role = "admin"
		return r.WithContext(tenant.As(r.Context(), tenant.Admin)), func() {}, nil
	}
	session, found := s.Engine.Tenants.EnterByID(id)
	return s.admit(w, r, session, found)
}

func (s *Server) admit(w http.ResponseWriter, r *http.Request, session tenant.Session, found bool) (known *http.Request, leave func(), err error) {
	entry := audit.Of(r.Context())
	if !found {
		return nil, nil, errdefs.Unauthorized.Errorf("the token is wrong: FORKD_TOKEN must match the file \"token\" in the daemon's data directory, or be a tenant's that was not revoked")
	}
	entry.Role, entry.Tenant, entry.TokenID = "tenant", session.Tenant, session.TokenID
	if err := s.open.add(session.Tenant); err != nil {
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
		s.open.remove(session.Tenant)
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

// BearerToken returns the token in a request's headers.
func BearerToken(r *http.Request) (token string, found bool) {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	for _, offered := range websocket.Subprotocols(r) { // a browser can set no other header of a websocket
		if rest, found := strings.CutPrefix(offered, api.TokenSubprotocol); found {
			scheme, token = "Bearer", rest
		}
	}
	return strings.TrimSpace(token), strings.EqualFold(scheme, "Bearer")
}

// LifetimeFor is the daemon's lifetime, for work that is done for a request's caller and ends with its token.
func (s *Server) LifetimeFor(r *http.Request) (context.Context, context.CancelFunc) {
	if session, ok := r.Context().Value(sessionKey{}).(tenant.Session); ok {
		return session.Bind(s.Lifetime)
	}
	return tenant.As(s.Lifetime, tenant.Caller(r.Context())), func() {}
}

// identify names a token's caller, and begins no call.
func (s *Server) identify(token string) (caller string, known bool) {
	if s.isAdmin(token) {
		return tenant.Admin, true
	}
	session, known := s.Engine.Tenants.Enter(token)
	if known {
		session.Leave()
	}
	return session.Tenant, known
}

// CheckOrigin refuses a request that another site's page has made.
func CheckOrigin(r *http.Request) error {
	origin := r.Header.Get("Origin")
	if parsed, err := url.Parse(origin); origin != "" && (err != nil || !strings.EqualFold(parsed.Host, r.Host)) {
		return errdefs.Forbidden.Errorf("the Origin %.100q is not this host", origin)
	}
	return nil
}
