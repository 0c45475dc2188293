package agent

import (
	"errors"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/forkd/forkd/core/guest/wire"
)

var errStopped = errors.New("the job was stopped")

// job is a command, a piece of code or a transfer, with the output that the host has not read yet.
type job struct {
	began time.Time
	input input
	// kept is nil unless the job is a process.
	kept *kept
	// transfer marks work that means nothing without its caller.
	transfer bool
	// launched is closed once the work has begun, or has failed to.
	launched  chan struct{}
	launching sync.Once

	mu      sync.Mutex
	changed sync.Cond
	chunks  []chunk
	// block is the one that is being filled.
	block []byte
	// The chunks cover the offsets from first to end.
	first, end uint64
	exit       *wire.Exit
	// abandoned output has no reader, so it is dropped and never holds up its writer.
	abandoned bool
	// ending lifts the limit for the last of the output, so that no reader holds up the job's end.
	ending bool
	// What Control acts on. They are set before launched is closed.
	pid      int
	terminal *os.File
	// stopped is closed to end the work early.
	stopped  chan struct{}
	timedOut bool
	timer    *time.Timer
}

func newJob(timeout time.Duration) *job {
	j := &job{began: time.Now(), stopped: make(chan struct{}), launched: make(chan struct{})}
	j.changed.L = &j.mu
	if timeout > 0 {
		j.timer = time.AfterFunc(timeout, func() { j.stop(true) })
	}
	return j
}

func (j *job) stop(timedOut bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if !isClosed(j.stopped) {
		j.timedOut = timedOut
		close(j.stopped)
		j.changed.Broadcast()
	}
}

// abandon is for a job whose output nobody will read.
func (j *job) abandon() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.abandoned = true
	j.dropBefore(j.end)
}

func (j *job) markLaunched() { j.launching.Do(func() { close(j.launched) }) }

func (j *job) markEnding() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.ending = true
	j.changed.Broadcast()
}

func (j *job) finish(exit *wire.Exit) {
	if j.timer != nil {
		j.timer.Stop()
	}
	defer j.markLaunched()
	j.mu.Lock()
	defer j.mu.Unlock()
	exit.TimedOut = exit.TimedOut && j.timedOut // and not merely released
	exit.Failure = printable(exit.Failure)
	exit.DurationMicros = time.Since(j.began).Microseconds()
	j.exit = exit
	if j.kept != nil {
		j.kept.endedAt = time.Now()
	}
	j.changed.Broadcast()
}

// fail ends a job that could not do its work.
func (j *job) fail(err error) {
	errno, _ := errors.AsType[syscall.Errno](err)
	j.finish(&wire.Exit{Code: 1, Failure: err.Error(), Errno: int32(errno)})
}
