// Package ctxutil has what package context lacks.
package ctxutil

import (
	"context"
	"time"
)

// Either returns a child of ctx that also ends with other, and then has its cause.
func Either(ctx, other context.Context) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	unwatch := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() { unwatch(); cancel(nil) }
}

// Sleep returns early, with the cause, if ctx ends.
func Sleep(ctx context.Context, delay time.Duration) error {
	select {
	case <-time.After(delay):
	case <-ctx.Done():
	}
	return context.Cause(ctx)
}
