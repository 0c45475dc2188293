// Package idlock serialises a plugin's calls for each id, so that a repeated call meets a finished one.
package idlock

import "sync"

// Locks is a mutex for each id in use. The zero value is ready.
type Locks struct {
	mu    sync.Mutex
	inUse map[string]chan struct{}
}

// Lock waits for the id to be free, and returns the function that frees it again.
func (l *Locks) Lock(id string) (unlock func()) {
	for {
		l.mu.Lock()
		busy, taken := l.inUse[id]
		if !taken {
			break
		}
		l.mu.Unlock()
		<-busy
	}
	defer l.mu.Unlock()
	if l.inUse == nil {
		l.inUse = map[string]chan struct{}{}
	}
	freed := make(chan struct{})
	l.inUse[id] = freed
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.inUse, id)
		close(freed)
	}
}
