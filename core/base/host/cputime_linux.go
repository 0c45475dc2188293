package host

import (
	"time"

	"golang.org/x/sys/unix"
)

// CPUTime is what a process has used so far, with its threads that have ended. It is 0 for a process that is gone.
func CPUTime(pid int) time.Duration {
	const schedulerClock = 2 // as clock_getcpuclockid(3) names a process's
	var used unix.Timespec
	_ = unix.ClockGettime(int32(^pid<<3|schedulerClock), &used)
	return time.Duration(used.Nano())
}
