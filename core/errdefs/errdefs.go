// Package errdefs defines forkd's error classes. A class says what the caller
// should do next, and survives every hop: plugin, core, REST and client.
package errdefs

import (
	"context"
	"errors"
	"fmt"
	"syscall"
)

// Class is a kind of failure. Its text is the "code" of a REST error.
// Test for one with errors.Is(err, errdefs.NotFound).
type Class string

// The classes.
const (
	// Invalid means that the request is wrong and must be changed.
	Invalid Class = "invalid"
	// Unauthorized means that the token is missing or wrong.
	Unauthorized Class = "unauthorized"
	// Forbidden means that the token is right, and the request is not allowed all the same.
	Forbidden Class = "forbidden"
	// NotFound means that the named object does not exist.
	NotFound Class = "not_found"
	// Conflict means that the object's present state forbids the request.
	Conflict Class = "conflict"
	// TooLarge means that the request is past a stated size limit.
	TooLarge Class = "too_large"
	// Unsupported means that this host or backend cannot do what was asked.
	Unsupported Class = "unsupported"
	// Unavailable means that the same request may succeed later.
	Unavailable Class = "unavailable"
	// OverQuota means that the tenant has all that it may, until it frees some.
	OverQuota Class = "over_quota"
	// DiskFull means that the host has no room for what was written.
	DiskFull Class = "disk_full"
	// RolledBack means that the guest was rewound while the request ran.
	RolledBack Class = "rolled_back"
	// Internal is every other failure.
	Internal Class = "internal"
)

func (c Class) Error() string { return string(c) }

// Errorf formats an error of this class. The class is not part of its text.
func (c Class) Errorf(format string, args ...any) error {
	return &classified{class: c, cause: fmt.Errorf(format, args...)}
}

type classified struct {
	class Class
	cause error
}

func (e *classified) Error() string   { return e.cause.Error() }
func (e *classified) Unwrap() []error { return []error{e.class, e.cause} }

// ClassOf returns the outermost class in err's chain.
func ClassOf(err error) Class {
	var class Class
	switch {
	case errors.As(err, &class):
		return class
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return DiskFull
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return Unavailable
	}
	return Internal
}
