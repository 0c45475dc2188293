package agent

import (
	"errors"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// maxBuffered is how much unread output a job holds before its writer must wait.
	maxBuffered = 2 * wire.MaxData
	// maxChunks bounds a reply's overhead when streams alternate byte by byte.
	maxChunks = 4096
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
	chunks  []*wire.Chunk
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

// write appends output, and waits while the host is behind. After the job's end it discards.
func (j *job) write(stream wire.Stream, data []byte) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.kept != nil {
		j.awaitReaders()
		defer j.forgetOldest()
	}
	for j.kept == nil && (j.end-j.first >= maxBuffered || len(j.chunks) >= 2*maxChunks) && j.exit == nil && !j.abandoned {
		j.changed.Wait()
	}
	if j.exit != nil || j.abandoned || len(data) == 0 {
		return
	}
	if last := len(j.chunks) - 1; last >= 0 && j.chunks[last].Stream == stream && len(j.chunks[last].Data) < pipeReadSize {
		j.chunks[last].Data = append(j.chunks[last].Data, data...)
	} else {
		j.chunks = append(j.chunks, &wire.Chunk{Stream: stream, Data: slices.Clone(data)})
	}
	j.end += uint64(len(data))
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

// Write makes the job a writer of its standard output. It fails once the job is stopped.
func (j *job) Write(data []byte) (int, error) {
	for piece := range slices.Chunk(data, wire.MaxData) {
		if isClosed(j.stopped) {
			return 0, errStopped
		}
		j.write(wire.Stream_STREAM_STDOUT, piece)
	}
	return len(data), nil
}

// read waits for output from offset on, or for the job's end.
func (j *job) read(offset uint64, batch bool) *wire.Output {
	wanted := uint64(1)
	if batch {
		wanted = wire.MaxData
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.dropBefore(offset)
	for j.exit == nil && !j.abandoned && j.end < offset+wanted && len(j.chunks) < maxChunks {
		j.changed.Wait()
	}
	return j.outputFrom(j.first)
}

// outputFrom returns one reply's worth. It needs mu.
func (j *job) outputFrom(offset uint64) *wire.Output {
	offset = min(max(offset, j.first), j.end)
	// Readers are mostly near the end.
	index, at := len(j.chunks), j.end
	for at > offset {
		index--
		at -= uint64(len(j.chunks[index].Data))
	}
	output := &wire.Output{Offset: offset}
	skip, left := int(offset-at), wire.MaxData
	for _, chunk := range j.chunks[index:min(len(j.chunks), index+maxChunks)] {
		if size := min(len(chunk.Data)-skip, left); size > 0 {
			output.Chunks = append(output.Chunks, &wire.Chunk{Stream: chunk.Stream, Data: chunk.Data[skip : skip+size]})
			left -= size
		}
		skip = 0
	}
	if offset+uint64(wire.MaxData-left) == j.end {
		output.Exit = j.exit
	}
	return output
}

func (j *job) dropBefore(offset uint64) {
	for j.first < min(offset, j.end) {
		chunk := j.chunks[0]
		size := min(uint64(len(chunk.Data)), offset-j.first)
		chunk.Data = chunk.Data[size:]
		j.first += size
		if len(chunk.Data) == 0 {
			j.chunks[0] = nil
			j.chunks = j.chunks[1:]
		}
	}
	j.changed.Broadcast()
}
