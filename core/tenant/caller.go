// Package tenant keeps the customers of one daemon apart.
package tenant

import "context"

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
