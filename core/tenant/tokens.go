package tenant

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	maxTokens = 32
	// secretPrefix lets scanners know a token that has leaked.
	secretPrefix = "forkd_"
)

// Token is all that is kept of one. Its secret has 128 random bits, so a fast hash is enough.
type Token struct {
	ID        string    `json:"id"`
	SHA256    string    `json:"sha256"`
	CreatedAt time.Time `json:"created_at"`
}

// Issued is a new token, at the only time when its secret is known.
type Issued struct {
	Token
	Secret string
}

func newToken() Issued {
	secret := secretPrefix + rand.Text()
	return Issued{Token{ID: ident.New("tok"), SHA256: hashOf(secret), CreatedAt: time.Now().UTC()}, secret}
}

func hashOf(secret string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(secret))) }

// Issue gives a tenant another token. With revokeOthers, it is then the only one.
func (r *Registry) Issue(name string, revokeOthers bool) (Issued, error) {
	issued := newToken()
	_, err := r.amend(name, func(t *Tenant) error {
		if revokeOthers {
			t.Tokens = nil
		}
		if len(t.Tokens) >= maxTokens {
			return errdefs.Conflict.Errorf("tenant %s has its limit of %d tokens: revoke one first", name, maxTokens)
		}
		t.Tokens = append(slices.Clip(t.Tokens), issued.Token)
		return nil
	})
	return issued, err
}

// Revoke ends a token, and the calls that are in flight with it.
func (r *Registry) Revoke(name, id string) error {
	_, err := r.amend(name, func(t *Tenant) error {
		others := slices.DeleteFunc(slices.Clone(t.Tokens), func(token Token) bool { return token.ID == id })
		if len(others) == len(t.Tokens) {
			return errdefs.NotFound.Errorf("token %.80s of tenant %s not found", id, name)
		}
		t.Tokens = others
		return nil
	})
	return err
}

// Session is a token that works.
type Session struct {
	Tenant, TokenID string
	// Valid ends when the token is revoked.
	Valid context.Context

	account *account
	revoke  context.CancelCauseFunc
}

// replaceSessions needs mu.
func (r *Registry) replaceSessions(a *account, tokens []Token) {
	for _, old := range a.Tokens {
		if !slices.ContainsFunc(tokens, func(token Token) bool { return token.ID == old.ID }) {
			r.byToken[old.SHA256].revoke(errdefs.Unauthorized.Errorf("the token was revoked"))
			delete(r.byToken, old.SHA256)
		}
	}
	for _, token := range tokens {
		if r.byToken[token.SHA256] == nil {
			session := &Session{TokenID: token.ID, account: a}
			session.Valid, session.revoke = context.WithCancelCause(context.Background())
			r.byToken[token.SHA256] = session
		}
	}
}

// Enter begins a call, if the secret is a tenant's. End it with Leave.
func (r *Registry) Enter(secret string) (Session, bool) {
	hash := hashOf(secret)
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.byToken[hash].enter()
}

// EnterByID is Enter for a caller who has shown otherwise that it acts for the token.
func (r *Registry) EnterByID(id string) (Session, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, session := range r.byToken {
		if session.TokenID == id {
			return session.enter()
		}
	}
	return Session{}, false
}

// enter needs the Registry's mu.
func (s *Session) enter() (Session, bool) {
	if s == nil {
		return Session{}, false
	}
	s.account.calls.Add(1)
	session := *s
	session.Tenant = s.account.Name
	return session, true
}

// Leave ends the call that Enter began.
func (s Session) Leave() { s.account.calls.Done() }

// Bind returns a context that acts for the tenant, and ends when the token is revoked.
func (s Session) Bind(parent context.Context) (context.Context, context.CancelFunc) {
	return ctxutil.Either(As(parent, s.Tenant), s.Valid)
}
