package plugin

import (
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/forkd/forkd/core/errdefs"
)

// Classes cross the wire as plain gRPC codes, which a plugin in any language can send.
var classCodes = map[errdefs.Class]codes.Code{
	errdefs.Invalid:      codes.InvalidArgument,
	errdefs.Unauthorized: codes.Unauthenticated,
	errdefs.Forbidden:    codes.PermissionDenied,
	errdefs.NotFound:     codes.NotFound,
	errdefs.Conflict:     codes.FailedPrecondition,
	errdefs.TooLarge:     codes.OutOfRange,
	errdefs.Unsupported:  codes.Unimplemented,
	errdefs.Unavailable:  codes.Unavailable,
	errdefs.DiskFull:     codes.ResourceExhausted,
	errdefs.RolledBack:   codes.Aborted,
	errdefs.Internal:     codes.Internal,
}

func toStatus(err error) error {
	if _, isStatus := status.FromError(err); isStatus {
		return err
	}
	return status.Error(classCodes[errdefs.ClassOf(err)], err.Error())
}

func fromStatus(err error) error {
	if err == nil {
		return nil
	}
	failure := status.Convert(err)
	for class, code := range classCodes {
		if code == failure.Code() {
			return class.Errorf("%s", failure.Message())
		}
	}
	return errdefs.Internal.Errorf("%s", failure.Message())
}
