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

// Sleep reports false if ctx has ended, and then returns early.
func Sleep(ctx context.Context, delay time.Duration) bool {
	select {
	case <-time.After(delay):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
