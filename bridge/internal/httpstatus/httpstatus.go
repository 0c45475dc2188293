// Package httpstatus gives each class of error its status.
package httpstatus

import (
	"net/http"

	"github.com/forkd/forkd/core/errdefs"
)

var classStatus = map[errdefs.Class]int{
	errdefs.Invalid:      http.StatusBadRequest,
	errdefs.Unsupported:  http.StatusBadRequest,
	errdefs.Unauthorized: http.StatusUnauthorized,
	errdefs.Forbidden:    http.StatusForbidden,
	errdefs.NotFound:     http.StatusNotFound,
	errdefs.Conflict:     http.StatusConflict,
	errdefs.RolledBack:   http.StatusConflict,
	errdefs.TooLarge:     http.StatusRequestEntityTooLarge,
	errdefs.OverQuota:    http.StatusTooManyRequests,
	errdefs.Internal:     http.StatusInternalServerError,
	errdefs.Unavailable:  http.StatusServiceUnavailable,
	errdefs.DiskFull:     http.StatusInsufficientStorage,
}

// Of returns the status of a class.
func Of(class errdefs.Class) int { return classStatus[class] }
