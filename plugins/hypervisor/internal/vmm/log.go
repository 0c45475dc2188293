package vmm

import (
	"context"
	"os"
	"regexp"
	"strings"
	"time"
	"unicode"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/plugin/hypervisor"
)

const (
	// keptLog is how much of a log stays on disk: a guest can write to its console without end.
	keptLog      = 256 << 10
	trimInterval = 5 * time.Second
	searchedLog  = 16 << 10
	reportedLog  = 1500
)

// The line that names an exception, of whatever kind, has the count of those so far: [#1].
var crashStart = regexp.MustCompile(`BUG: |kernel BUG at|[^\]\n]*\[#1\]|Kernel panic`)

// OpenLog opens it for appending.
func (v *VMM) OpenLog() (*os.File, error) {
	return os.OpenFile(v.Path(hypervisor.LogName), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

func trimLog(until context.Context, path string) {
	// All VMMs are looked at in the same instant, so that the plugin wakes only once for them.
	for ctxutil.Sleep(until, trimInterval-time.Duration(time.Now().UnixNano())%trimInterval) == nil {
		if info, err := os.Stat(path); err != nil || info.Size() < 2*keptLog {
			continue
		} else if fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0); err == nil {
			_ = unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, info.Size()-keptLog)
			unix.Close(fd)
		}
	}
}

// logTail returns the end of a log as plain text, since the guest wrote part of it.
func logTail(path string) (plain string, panicked bool) {
	file, err := os.Open(path)
	if err != nil {
		return "", false
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return "", false
	}
	tail := make([]byte, min(info.Size(), searchedLog))
	n, _ := file.ReadAt(tail, info.Size()-int64(len(tail)))
	text := string(tail[:n])
	start := max(0, len(text)-reportedLog)
	// A crash's cause is in its first lines, and a long stack follows.
	if panicked = strings.Contains(text, "Kernel panic"); panicked {
		start = crashStart.FindStringIndex(text)[0]
	}
	return strings.TrimSpace(strings.Map(func(r rune) rune {
		if r == '\n' || unicode.IsPrint(r) {
			return r
		}
		return -1
	}, text[start:min(len(text), start+reportedLog)])), panicked
}
