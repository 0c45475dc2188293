package server

import (
	"bytes"
	"sync"

	"github.com/forkd/forkd/bridge/api"
)

// RecentLog keeps the end of the daemon's log, wherever the rest goes. The zero value is ready.
type RecentLog struct {
	mu   sync.Mutex
	kept bytes.Buffer
	end  int64
}

func (l *RecentLog) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.kept.Write(line)
	for l.end += int64(len(line)); l.kept.Len() > api.MaxLogBytes; {
		_, _ = l.kept.ReadBytes('\n')
	}
	return len(line), nil
}

// From returns what is kept from an offset on. One past the end is from an earlier daemon, and counts as 0.
func (l *RecentLog) From(offset int64) api.Log {
	l.mu.Lock()
	defer l.mu.Unlock()
	text := l.kept.Bytes()
	if wanted := l.end - offset; wanted >= 0 && wanted < int64(len(text)) {
		text = text[int64(len(text))-wanted:]
	}
	return api.Log{Text: string(text), Offset: l.end}
}
