// Package tenant keeps the customers of one daemon apart.
package tenant

import (
	"context"
	"log/slog"
	"runtime/debug"
	"strings"

	"github.com/forkd/forkd/core/errdefs"
)

// Admin is the administrator's name, and the owner of all that was made without a tenant.
const Admin = ""

type callerKey struct{}

// As returns a context whose calls are made for the named tenant.
func As(ctx context.Context, name string) context.Context {
	return context.WithValue(ctx, callerKey{}, name)
}

// nobody is no tenant's name. So it owns nothing, has no quota, and is not the administrator.
const nobody = "(nobody)"

// Caller names the tenant for whom a call is made. A context that names none is a bug, and its calls are refused.
func Caller(ctx context.Context) string {
	name, named := ctx.Value(callerKey{}).(string)
	if !named {
		slog.Error("a call names no caller", "stack", string(debug.Stack()))
		return nobody
	}
	return name
}

// RequireAdmin refuses a tenant what only the administrator may have.
func RequireAdmin(ctx context.Context, what string) error {
	if Caller(ctx) == Admin {
		return nil
	}
	return errdefs.Forbidden.Errorf("%s is for the administrator alone", what)
}

// Key files a name that is private to its owner. The administrator's names are their own keys.
func Key(owner, name string) string {
	if owner == Admin && !strings.Contains(name, "/") {
		return name
	}
	return owner + "/" + name
}
