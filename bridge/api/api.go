// Package api holds the bodies of the REST API, for the server and the Go client.
// Their tags also make the OpenAPI document.
package api

import (
	"io/fs"
	"net/http"

	"github.com/forkd/forkd/core/errdefs"
)

// IdempotencyKey is the header that makes a POST safe to send again.
const IdempotencyKey = "Idempotency-Key"

// ReplayOnly is the header that asks for the reply to an IdempotencyKey, and never has the call carried out.
const ReplayOnly = "Idempotent-Replay-Only"

// Error is the body of every failure.
type Error struct {
	Message string        `json:"error"`
	Code    errdefs.Class `json:"code" doc:"The kind of failure, such as invalid or not_found"`
	Errno   errdefs.Errno `json:"errno,omitempty" doc:"Why an operation on a file failed, by Linux's name, such as EACCES or EISDIR"`
	// Conflicts is a pointer so that errors stay comparable.
	Conflicts *[]Conflict `json:"conflicts,omitempty" doc:"Those of a merge"`
	Status    int         `json:"-"`
}

func (e *Error) Error() string { return e.Message }

// Unwrap lets errors.Is test the class.
func (e *Error) Unwrap() error { return e.Code }

// Is lets errors.Is test a file's failure as it would a local one's.
func (e *Error) Is(target error) bool {
	switch e.Errno {
	case "EACCES", "EPERM":
		return target == fs.ErrPermission
	case "EEXIST", "ENOTEMPTY":
		return target == fs.ErrExist
	case "ENOENT":
		return target == fs.ErrNotExist
	}
	return false
}

// GetStatus returns the HTTP status.
func (e *Error) GetStatus() int { return e.Status }

// GetHeaders asks a client to try again soon where that may help.
func (e *Error) GetHeaders() http.Header {
	if e.Status != http.StatusTooManyRequests && e.Status != http.StatusServiceUnavailable {
		return nil
	}
	return http.Header{"Retry-After": {"1"}}
}

// Health answers /healthz.
type Health struct {
	OK bool `json:"ok"`
}

// Version answers /version.
type Version struct {
	Version string `json:"version"`
	API     string `json:"api"`
}

// DashboardLink signs a browser in once, within 5 minutes.
type DashboardLink struct {
	Path string `json:"path" doc:"Follows the daemon's URL"`
}

// MaxLogBytes is the most of a log that one reply has.
const MaxLogBytes = 256 << 10

// Log is the end of a log.
type Log struct {
	Text   string `json:"text" doc:"At most 256 KiB"`
	Offset int64  `json:"offset" doc:"Where to go on from"`
}
