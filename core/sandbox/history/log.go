package history

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
)

const (
	// MaxBytes is the size at which a log forgets its older half.
	MaxBytes = 2 << 20
	// maxMarks is how many of one step's branches outlast that.
	maxMarks = 64
	// recentJobs is how far back a call that is sent again is recognised.
	recentJobs = 256
)

// Log is one sandbox's. A write that fails is only logged, since a full disk must not stop the command that would make room.
type Log struct {
	path string

	mu     sync.Mutex
	loaded bool
	// closed is set once the file is erased, or is not ours to write.
	closed, unsynced, failing bool
	last, tip, size, limit    int
	recent                    []job
	checkpoints               []checkpoint
}

type job struct {
	id    uint64
	index int
	ended bool
}

// At reads and creates nothing yet.
func At(path string) *Log { return &Log{path: path} }

// lock returns the function that unlocks.
func (l *Log) lock() func() {
	l.mu.Lock()
	if l.loaded {
		return l.mu.Unlock
	}
	t, size, err := read(l.path)
	if err != nil {
		l.closed = true
		l.report(err)
	}
	l.loaded, l.tip, l.size, l.limit = true, t.Tip, size, MaxBytes
	for _, entry := range t.Entries {
		l.note(entry)
	}
	return l.mu.Unlock
}

func (l *Log) note(entry Entry) {
	l.last = max(l.last, entry.Index)
	if entry.Job != 0 {
		l.recent = append(l.recent[max(0, len(l.recent)+1-recentJobs):], job{entry.Job, entry.Index, entry.Outcome != nil && entry.Outcome.ExitCode != nil})
	}
	if entry.Checkpoint != "" {
		l.checkpoints = append(l.checkpoints, checkpoint{entry.Index, entry.Checkpoint})
	}
}

func (l *Log) report(err error) {
	if err != nil && !l.failing {
		slog.Warn("a sandbox's history has a gap", "error", err)
	}
	l.failing = err != nil
}

func (l *Log) write(change line) {
	if l.closed {
		return
	}
	var text []byte
	if l.size == 0 {
		text = line{Format: Format}.appendTo(nil)
		_ = os.Mkdir(filepath.Dir(l.path), 0o700)
	}
	file, err := os.OpenFile(l.path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err == nil {
		var written int
		written, err = file.Write(change.appendTo(text))
		l.size, l.unsynced, err = l.size+written, true, errors.Join(err, file.Close())
	}
	if err == nil && l.size > l.limit {
		err = l.halve()
	}
	l.report(err)
}

func (l *Log) halve() error {
	t, _, err := read(l.path)
	if err != nil {
		return err
	}
	text := t.halved(func(entry Entry) bool {
		return slices.Contains(l.checkpoints, checkpoint{entry.Index, entry.Checkpoint})
	})
	if err = fsutil.WriteFile(l.path, text, 0o600); fsutil.Changed(err) {
		t, l.size, err = read(l.path)
		l.tip = t.Tip
	}
	l.limit = max(MaxBytes, l.size*3/2)
	return err
}

// Reserve returns the index for a step that is about to begin.
func (l *Log) Reserve() int {
	defer l.lock()()
	l.last++
	return l.last
}

// Begin records a step whose index was reserved, as the guest's latest.
func (l *Log) Begin(entry Entry) {
	defer l.lock()()
	entry.After, entry.At, entry.Text = l.tip, time.Now().UTC(), shorten(entry.Text)
	l.tip = entry.Index
	l.note(entry)
	l.write(line{Began: &entry})
}

// End records a step's outcome, in the place of any earlier one.
func (l *Log) End(index int, outcome Outcome) {
	defer l.lock()()
	if at := slices.IndexFunc(l.recent, func(j job) bool { return j.index == index }); at >= 0 {
		l.recent[at].ended = outcome.ExitCode != nil
	}
	outcome.Error = shorten(outcome.Error)
	l.write(line{Ended: index, Outcome: &outcome})
}

// Recent returns the step of a job that began lately, or 0, and whether it has an exit code.
func (l *Log) Recent(id uint64) (index int, ended bool) {
	defer l.lock()()
	if at := slices.IndexFunc(l.recent, func(j job) bool { return j.id == id }); at >= 0 {
		return l.recent[at].index, l.recent[at].ended
	}
	return 0, false
}

// Tip returns the last step that the guest's present follows from, or 0.
func (l *Log) Tip() int {
	defer l.lock()()
	return l.tip
}

// Rewind records that the guest is again as it was after a step.
func (l *Log) Rewind(tip int) {
	defer l.lock()()
	if l.tip != tip {
		l.tip = tip
		l.write(line{Tip: &tip})
	}
}

// Mark records that the guest was saved under a tag, at a tip.
func (l *Log) Mark(tag string, tip int) {
	defer l.lock()()
	if l.size > 0 {
		l.write(line{Mark: tag, MarkedAt: tip})
	}
}

// Sync makes the log so far outlast a power cut.
func (l *Log) Sync() {
	defer l.lock()()
	if l.unsynced && !l.closed {
		dir := filepath.Dir(l.path)
		err := errors.Join(fsutil.Sync(l.path), fsutil.Sync(dir), fsutil.Sync(filepath.Dir(dir)))
		l.unsynced = err != nil
		l.report(err)
	}
}

// Read returns all that the log holds.
func (l *Log) Read() (Timeline, error) {
	defer l.lock()()
	t, _, err := read(l.path)
	return t, err
}

// Erase removes the log. Later writes are dropped.
func (l *Log) Erase() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.loaded, l.closed = true, true
	return os.RemoveAll(l.path)
}
