package guest

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/forkd/forkd/core/guest/wire"
)

func TestExitCodeReadsWhatReleasedAgentsReport(t *testing.T) {
	for exit, want := range map[*wire.Exit]int{
		{Code: 1}:                  1,
		{Code: -9}:                 -9,
		{Code: -9, TimedOut: true}: 124,
		{Code: 0, TimedOut: true}:  124,

		{Code: 1, Failure: "x: command not found in PATH (/bin)"}:                           127,
		{Code: 1, Failure: "/x: no such file or directory", Errno: int32(syscall.ENOENT)}:   127,
		{Code: 1, Failure: "/etc/passwd: permission denied", Errno: int32(syscall.EACCES)}:  126,
		{Code: 1, Failure: "the working directory /x is not a directory"}:                   126,
		{Code: 1, Failure: `the guest has no user "x"`}:                                     126,
		{Code: 1, Failure: "the command reached its limit of 9 processes and threads"}:      1,
		{Code: 1, Failure: "InterpreterError: the interpreter was killed by signal SIGBUS"}: 1,
	} {
		assert.Equal(t, want, ExitCode(exit), "%v", exit)
	}
}

func TestShellStatusAddsSignalsTo128(t *testing.T) {
	for code, want := range map[int]int{0: 0, 3: 3, -9: 137} {
		assert.Equal(t, want, ShellStatus(code))
	}
}
