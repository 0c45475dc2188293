package guest

import (
	"strings"
	"syscall"

	"github.com/forkd/forkd/core/guest/wire"
)

// The exit codes of a job that has none of its own, as timeout(1) and the shells have them.
const (
	ExitTimedOut  = 124
	ExitCannotRun = 126
	ExitNotFound  = 127
)

// ExitCode is the code that users see, which is -N after signal N.
// The agent in a snapshot never changes, so this reads what every agent reports: 1, and a failure in words.
func ExitCode(exit *wire.Exit) int {
	errno, failure := syscall.Errno(exit.GetErrno()), exit.GetFailure()
	switch {
	case exit.GetTimedOut():
		return ExitTimedOut
	case errno == syscall.ENOENT:
		return ExitNotFound
	case errno != 0, strings.HasPrefix(failure, "the working directory "), strings.HasPrefix(failure, "the guest has no "):
		return ExitCannotRun
	case strings.Contains(failure, ": command not found in PATH"):
		return ExitNotFound
	}
	return int(exit.GetCode())
}

// ShellStatus turns a job's exit code, which is -N after signal N, into what a shell would report.
func ShellStatus(code int) int {
	if code < 0 {
		return 128 - code
	}
	return code
}
