// Package event tells subscribers what comes, changes and goes.
package event

import (
	"sync"

	"github.com/forkd/forkd/core/tenant"
)

// Backlog is how many events a subscriber may fall behind.
const Backlog = 4096

// Change is what became of an event's subject.
type Change string

// The changes.
const (
	Created Change = "created"
	Changed Change = "changed"
	Removed Change = "removed"
)

// Event is one change. Subject is the publisher's own description, which nobody may alter.
type Event struct {
	Change  Change
	Subject any
}

// Bus never blocks a publisher, so Publish can be called under any lock. A nil Bus drops all.
type Bus struct {
	mu          sync.Mutex
	subscribers map[chan Event]string
}

// Private is a subject that says which tenants may know of it. Any other is for the administrator alone.
type Private interface{ VisibleTo(caller string) bool }

func isVisible(subject any, caller string) bool {
	if private, ok := subject.(Private); ok {
		return private.VisibleTo(caller)
	}
	return caller == tenant.Admin
}

// Subscribe returns the events from now on that a caller may know of. The channel is closed by cancel, or if its reader falls behind.
func (b *Bus) Subscribe(caller string) (events <-chan Event, cancel func()) {
	queue := make(chan Event, Backlog)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.subscribers == nil {
		b.subscribers = map[chan Event]string{}
	}
	b.subscribers[queue] = caller
	return queue, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		if _, open := b.subscribers[queue]; open {
			close(queue)
			delete(b.subscribers, queue)
		}
	}
}

// Publish gives an event to every subscriber.
func (b *Bus) Publish(change Change, subject any) {
	if b == nil {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for queue, caller := range b.subscribers {
		if !isVisible(subject, caller) {
			continue
		}
		select {
		case queue <- Event{change, subject}:
		default:
			close(queue)
			delete(b.subscribers, queue)
		}
	}
}
