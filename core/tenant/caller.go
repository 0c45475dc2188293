// Package tenant keeps the customers of one daemon apart.
package tenant

import (
	"context"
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

// Caller names the tenant for whom a call is made.
func Caller(ctx context.Context) string {
	name, _ := ctx.Value(callerKey{}).(string)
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
