package agent

import (
	"time"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// keptBytes is how much of a process's output stays, and leadBytes how far it may run ahead of its fastest reader.
	keptBytes = 4 << 20
	leadBytes = 2 << 20
	// keptChunks bounds the overhead of streams that alternate in tiny writes.
	keptChunks = 8 * maxChunks
	// readerPatience is how long a process waits for a reader that has gone quiet.
	readerPatience = 30 * time.Second
	// pollTime ends a read that has nothing, so that those of readers who have left do not pile up.
	pollTime = 10 * time.Second
)

// kept is what a job has as a process. The job's mu guards it.
type kept struct {
	id   uint64
	keep wire.Keep
	args []string
	note []byte
	// The furthest that any reader has acknowledged, and has asked from.
	acknowledged, asked uint64
	readerSeen, endedAt time.Time
	// delivered says that a reader has come to the end.
	delivered bool
}

func newKept(request *wire.Start) *kept {
	if request.GetKeep() == wire.Keep_KEEP_NONE {
		return nil
	}
	return &kept{id: request.GetJob(), keep: request.GetKeep(), args: shorten(request.GetCommand().GetArgs()), note: request.GetNote(), readerSeen: time.Now()}
}

func (k *kept) hasReader() bool { return time.Since(k.readerSeen) < readerPatience }

// waitUntil is a wait for a change that ends at the deadline. It needs mu.
func (j *job) waitUntil(deadline time.Time) {
	defer time.AfterFunc(time.Until(deadline), func() {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.changed.Broadcast()
	}).Stop()
	j.changed.Wait()
}

// awaitReaders holds a writer back while one more write could push out what no reader has. It needs mu.
func (j *job) awaitReaders() {
	for k := j.kept; j.exit == nil && k.hasReader(); j.waitUntil(k.readerSeen.Add(readerPatience)) {
		lead := uint64(leadBytes)
		// Code that is stopped must still be able to say so.
		ending := j.ending || isClosed(j.stopped)
		if ending {
			lead = keptBytes - wire.MaxData
		}
		j.forgetOldest()
		if j.end-k.acknowledged < lead && (len(j.chunks) <= keptChunks || (ending && len(j.chunks) <= 2*keptChunks)) {
			return
		}
	}
}

// forgetOldest needs mu.
func (j *job) forgetOldest() {
	if j.end-j.first > keptBytes {
		j.dropBefore(j.end - keptBytes)
	}
	for len(j.chunks) > keptChunks {
		next := j.first + uint64(len(j.chunks[0].data))
		if next > j.kept.asked && j.kept.hasReader() {
			return
		}
		j.dropBefore(next)
	}
}

// acknowledge needs mu.
func (j *job) acknowledge(offset uint64) {
	j.kept.acknowledged, j.kept.readerSeen = max(j.kept.acknowledged, min(offset, j.end)), time.Now()
	j.changed.Broadcast()
}

// follow is read for a process.
func (j *job) follow(offset, acknowledged uint64) *wire.Output {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.kept.asked = max(j.kept.asked, min(offset, j.end))
	j.acknowledge(acknowledged)
	for deadline := time.Now().Add(pollTime); j.exit == nil && j.end <= offset && time.Now().Before(deadline); {
		j.waitUntil(deadline)
	}
	output := j.outputFrom(offset)
	j.kept.delivered = j.kept.delivered || output.GetExit() != nil
	return output
}

// dropReaders is for a reader that has left, and for a child, since the readers stay with its source.
func (j *job) dropReaders() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.kept.readerSeen = time.Time{}
	j.changed.Broadcast()
}
