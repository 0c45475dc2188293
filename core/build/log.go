package build

import (
	"context"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/forkd/forkd/core/errdefs"
)

const (
	// keptLog is how much of a log's end can be read.
	keptLog = 1 << 20
	// maxPiece is the most text that one Read returns.
	maxPiece = 64 << 10
)

// Log is the end of a build's output, as valid UTF-8 that is read by offset. A slow reader holds nothing up.
type Log struct {
	mu sync.Mutex
	// text begins at the offset start.
	text  []byte
	start int64
	// partial is the start of a character whose rest has not come yet.
	partial []byte
	closed  bool
	// changed is closed and replaced at each change.
	changed chan struct{}
	// lastLine is when the present step began, and lastText when anything was last added.
	lastLine, lastText time.Time
	// moved counts the bytes that the present step has sent to its guest or taken from it.
	moved atomic.Int64
}

// quietInterval is the longest that a build's log stays silent.
const quietInterval = 10 * time.Second

// reportProgress adds a line whenever the log has been silent for long, until stop is called.
func (l *Log) reportProgress() (stop func()) {
	ticker, stopped := time.NewTicker(quietInterval/4), make(chan struct{})
	go func() {
		for {
			select {
			case now := <-ticker.C:
				l.reportIfQuiet(now)
			case <-stopped:
				return
			}
		}
	}()
	return func() { ticker.Stop(); stopped <- struct{}{} }
}

func (l *Log) reportIfQuiet(now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.lastLine.IsZero() || now.Sub(l.lastText) < quietInterval {
		return
	}
	text := "still at it after " + now.Sub(l.lastLine).Round(time.Second).String()
	if moved := l.moved.Load(); moved >= 1<<20 {
		text += fmt.Sprintf(", %d MiB so far", moved>>20)
	}
	l.addLine(text)
}

// counting returns a writer whose bytes count as the step's progress.
func (l *Log) counting(w io.Writer) io.Writer { return io.MultiWriter(w, counter{&l.moved}) }

type counter struct{ bytes *atomic.Int64 }

func (c counter) Write(p []byte) (int, error) {
	c.bytes.Add(int64(len(p)))
	return len(p), nil
}

func newLog() *Log { return &Log{changed: make(chan struct{})} }

// Line adds a line of forkd's own.
func (l *Log) Line(text string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lastLine = time.Now()
	l.moved.Store(0)
	l.addLine(text)
}

func (l *Log) addLine(text string) {
	text = "=> " + text + "\n"
	if len(l.partial) > 0 || (len(l.text) > 0 && l.text[len(l.text)-1] != '\n') {
		text = "\n" + text
	}
	l.add([]byte(text))
}

// Write adds what a guest has printed.
func (l *Log) Write(data []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.add(data)
}

func (l *Log) add(data []byte) {
	data, l.lastText = append(l.partial, data...), time.Now()
	whole := len(data)
	if last := runeStart(data, len(data)-1); last >= 0 && !utf8.FullRune(data[last:]) {
		whole = last
	}
	l.text, l.partial = append(l.text, strings.ToValidUTF8(string(data[:whole]), "\ufffd")...), append([]byte(nil), data[whole:]...)
	if excess := len(l.text) - keptLog; excess > 0 {
		excess = runeStart(l.text, excess)
		l.text, l.start = l.text[excess:], l.start+int64(excess)
	}
	l.wake()
}

// runeStart steps back to where the character at an index begins.
func runeStart(data []byte, at int) int {
	for back := 1; back < utf8.UTFMax && at > 0 && at < len(data) && !utf8.RuneStart(data[at]); back++ {
		at--
	}
	return at
}

func (l *Log) wake() {
	close(l.changed)
	l.changed = make(chan struct{})
}

func (l *Log) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.wake()
}

// CheckOffset refuses one that the log has not reached, which is that of another build's.
func (l *Log) CheckOffset(offset int64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if end := l.start + int64(len(l.text)); offset < 0 || offset > end {
		return errdefs.Invalid.Errorf("offset is %d, and the log of the latest build has %d bytes", offset, end)
	}
	return nil
}

// Read waits for text from a checked offset on, and returns where to go on. The text is empty at the log's end.
func (l *Log) Read(ctx context.Context, offset int64) (text string, next int64, err error) {
	for {
		text, next, changed := l.piece(offset)
		if changed == nil {
			return text, next, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return "", offset, context.Cause(ctx)
		}
	}
}

// piece returns a channel to wait on if it has nothing yet.
func (l *Log) piece(offset int64) (text string, next int64, changed chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if offset < l.start {
		return fmt.Sprintf("\n=> %d bytes of the log were dropped before they were read\n", l.start-offset), l.start, nil
	}
	rest := l.text[offset-l.start:]
	if len(rest) == 0 && !l.closed {
		return "", offset, l.changed
	}
	rest = rest[:runeStart(rest, min(len(rest), maxPiece))]
	return string(rest), offset + int64(len(rest)), nil
}
