// Package server has what the protocols on the daemon's port share: authentication, the audit log,
// routing between nodes, idempotency keys, errors, streamed bodies and the proxy to guests.
package server

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"

	"github.com/forkd/forkd/core/engine"
)

// Options are what the daemon serves.
type Options struct {
	Engine *engine.Engine
	// Token is the administrator's, and the key of all signatures.
	Token string
	// Lifetime ends the work that outlasts its request.
	Lifetime context.Context
	Log      *RecentLog
	// Stop asks the daemon to shut down.
	Stop func()
}

// Server is the state that the protocols share.
type Server struct {
	Options
	adminHash [sha256.Size]byte
	open      openCalls
}

// New returns a server.
func New(options Options) *Server {
	return &Server{options, sha256.Sum256([]byte(options.Token)), openCalls{limit: options.Engine.Config.Limits.OpenCalls, byTenant: map[string]int{}}}
}

// Sign returns 32 hexadecimal digits that only a holder of the administrator's token can derive from the parts.
func (s *Server) Sign(parts ...any) string {
	mac := hmac.New(sha256.New, []byte(s.Token))
	fmt.Fprintln(mac, parts...)
	return hex.EncodeToString(mac.Sum(nil)[:16])
}
