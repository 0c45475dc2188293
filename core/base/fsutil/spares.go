package fsutil

import (
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/forkd/forkd/core/base/ident"
)

const (
	sparePrefix = ".spare"
	// spareLinger is how long a spare waits for the next batch.
	spareLinger = 2 * time.Minute
)

// Spares keeps used directories to be renamed for their next use, which costs a fraction of removing one and making another.
// Those with the same key must have the same content.
type Spares[Key comparable] struct {
	parent string
	remove func(dir string) error

	mu sync.Mutex
	// kept has the newest last.
	kept   []spare[Key]
	expiry *time.Timer
	closed bool
}

type spare[Key comparable] struct {
	key   Key
	dir   string
	since time.Time
}

// NewSpares keeps them in parent, under names that begin with a dot.
func NewSpares[Key comparable](parent string, remove func(dir string) error) *Spares[Key] {
	return &Spares[Key]{parent: parent, remove: remove}
}

// Sweep removes those that an earlier process left. Call it before Keep.
func (s *Spares[Key]) Sweep() error {
	names, err := Names(s.parent)
	for _, name := range names {
		if strings.HasPrefix(name, sparePrefix) {
			err = errors.Join(err, s.remove(filepath.Join(s.parent, name)))
		}
	}
	return err
}

// Keep takes dir away, as a spare or else by removing it.
func (s *Spares[Key]) Keep(key Key, dir string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	kept := spare[Key]{key, filepath.Join(s.parent, ident.New(sparePrefix)), time.Now()}
	if s.closed || syscall.Rename(dir, kept.dir) != nil {
		return s.remove(dir)
	}
	if s.kept = append(s.kept, kept); s.expiry == nil {
		s.expiry = time.AfterFunc(spareLinger, s.expire)
	}
	return nil
}

// Take reports whether it has put a spare at dir.
func (s *Spares[Key]) Take(key Key, dir string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, each := range slices.Backward(s.kept) {
		if each.key == key && syscall.Rename(each.dir, dir) == nil {
			s.kept = slices.Delete(s.kept, i, i+1)
			return true
		}
	}
	return false
}

func (s *Spares[Key]) expire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.removeOlder(spareLinger / 2)
	if s.expiry = nil; len(s.kept) > 0 {
		s.expiry = time.AfterFunc(spareLinger, s.expire)
	}
}

func (s *Spares[Key]) removeOlder(age time.Duration) {
	for ; len(s.kept) > 0 && time.Since(s.kept[0].since) >= age; s.kept = s.kept[1:] {
		if err := s.remove(s.kept[0].dir); err != nil {
			slog.Warn("a spare directory stays until the next start", "error", err)
		}
	}
}

// Close removes them all, and keeps no more.
func (s *Spares[Key]) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed = true; s.expiry != nil {
		s.expiry.Stop()
	}
	s.removeOlder(0)
}
