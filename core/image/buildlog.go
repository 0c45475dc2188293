package image

import (
	"bytes"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/errdefs"
)

const (
	keptLines    = 8
	maxLineBytes = 300
)

// buildSteps turns the starts of mmdebstrap's lines into progress lines.
var buildSteps = []struct{ prefix, step string }{
	{"I: running apt-get update", "reading Debian's package lists"},
	{"I: downloading packages", "downloading packages"},
	{"I: extracting archives", "unpacking"},
	{"I: installing essential packages", "installing the base system"},
	{"I: installing remaining packages", "installing packages"},
	{"I: running --customize-hook", "configuring"},
	{"I: creating tarball", "writing"},
}

// buildLog reads mmdebstrap's standard error, reports its steps, and keeps
// enough to explain a failure.
type buildLog struct {
	report   func(step string)
	partial  []byte
	problems []string
	last     []string
}

func (l *buildLog) Write(p []byte) (int, error) {
	for piece := range bytes.Lines(p) {
		l.partial = append(l.partial, piece[:min(len(piece), maxLineBytes-len(l.partial))]...)
		if piece[len(piece)-1] == '\n' {
			l.endLine()
		}
	}
	return len(p), nil
}

func (l *buildLog) endLine() {
	line := strings.TrimSpace(string(l.partial))
	l.partial = l.partial[:0]
	if line == "" {
		return
	}
	for _, known := range buildSteps {
		if strings.HasPrefix(line, known.prefix) {
			l.report(known.step)
		}
	}
	if isProblem(line) && len(l.problems) < keptLines && !slices.Contains(l.problems, line) {
		l.problems = append(l.problems, line)
	}
	l.last = append(l.last[max(0, len(l.last)-keptLines+1):], line)
}

func isProblem(line string) bool {
	return strings.HasPrefix(line, "E: ") || strings.HasPrefix(line, "dpkg: error") ||
		strings.HasPrefix(line, "W: GPG error") || strings.Contains(line, "No space left")
}

// class tells the caller's mistake from the host's trouble.
func (l *buildLog) class() errdefs.Class {
	mentions := func(texts ...string) bool {
		return slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(l.cause(), text) })
	}
	switch {
	case mentions("No space left"):
		return errdefs.DiskFull
	case mentions("Failed to fetch", "GPG error", "is not signed"):
		return errdefs.Unavailable
	case mentions("Unable to locate package", "no installation candidate", "was not found", "broken packages"):
		return errdefs.Invalid
	}
	return errdefs.Internal
}

// cause prefers the first errors, since later ones only follow from them.
func (l *buildLog) cause() string {
	l.endLine()
	if len(l.problems) > 0 {
		return strings.Join(l.problems, "\n")
	}
	return strings.Join(l.last, "\n")
}
