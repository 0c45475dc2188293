// Package audit records who asked the daemon for what, and how that ended. It is given no body and no query, and so no secret.
package audit

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"sync"
	"time"
)

// Entry is one line of the log.
type Entry struct {
	Time time.Time `json:"time"`
	// Role is admin, tenant, or none for a caller without a good token.
	Role    string `json:"role"`
	Tenant  string `json:"tenant,omitempty"`
	TokenID string `json:"token_id,omitempty"`
	Remote  string `json:"remote"`
	Method  string `json:"method"`
	// Route is the pattern, and Object the names that filled it.
	Route   string            `json:"route"`
	Object  map[string]string `json:"object,omitempty"`
	Created []string          `json:"created,omitempty"`
	Status  int               `json:"status"`
	// Code is the class of a failure. Its text may quote the request, and is left out.
	Code       string  `json:"code,omitempty"`
	DurationMS float64 `json:"duration_ms"`
}

type entryKey struct{}

// With returns a context through which the call's own goroutine can add to its entry.
func With(ctx context.Context, entry *Entry) context.Context {
	return context.WithValue(ctx, entryKey{}, entry)
}

// Of returns the call's entry, or one that goes nowhere.
func Of(ctx context.Context) *Entry {
	if entry, ok := ctx.Value(entryKey{}).(*Entry); ok {
		return entry
	}
	return &Entry{}
}

// Log is a file of JSON lines. When it is full it takes the suffix .1, in place of the last that did. A nil Log drops all.
type Log struct {
	path  string
	limit int64

	mu      sync.Mutex
	file    *os.File
	size    int64
	failing bool
}

// New returns a log that creates its file with the first entry. With a limit of 0 it returns nil.
func New(path string, limit int64) *Log {
	if limit == 0 {
		return nil
	}
	return &Log{path: path, limit: limit}
}

// Write adds an entry. A log that cannot be written fails no call, and says so in the daemon's own.
func (l *Log) Write(entry *Entry) {
	if l == nil {
		return
	}
	line, _ := json.Marshal(entry) // plain data
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.append(append(line, '\n'))
	if err != nil && !l.failing {
		slog.Error("the audit log is losing entries", "error", err)
	}
	l.failing = err != nil
}

func (l *Log) append(line []byte) error {
	if err := l.open(); err != nil {
		return err
	}
	if l.size > 0 && l.size+int64(len(line)) > l.limit {
		if err := errors.Join(l.close(), os.Rename(l.path, l.path+".1"), l.open()); err != nil {
			return err
		}
	}
	if _, err := l.file.Write(line); err != nil {
		return errors.Join(err, l.file.Truncate(l.size)) // half a line would spoil the next
	}
	l.size += int64(len(line))
	return nil
}

func (l *Log) open() error {
	if l.file != nil {
		return nil
	}
	file, err := os.OpenFile(l.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	info, err := file.Stat()
	if err != nil {
		return errors.Join(err, file.Close())
	}
	l.file, l.size = file, info.Size()
	return nil
}

func (l *Log) close() error {
	file := l.file
	l.file = nil
	return file.Close()
}

// Close closes the file.
func (l *Log) Close() {
	if l != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		_ = l.close()
	}
}
