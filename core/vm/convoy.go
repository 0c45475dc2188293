package vm

import (
	"sync"
	"time"
)

// convoyPatience is the longest that one waits for the others.
const convoyPatience = 50 * time.Millisecond

// convoy lets callers that are in a step at the same time leave it together. Their next calls to the plugins
// then share their writes and wake-ups, which are most of what a call costs. One that is alone never waits.
type convoy struct {
	mu      sync.Mutex
	current *party
}

type party struct {
	inside int
	leave  chan struct{}
}

func (c *convoy) pass(step func()) {
	c.mu.Lock()
	if c.current == nil {
		c.current = &party{leave: make(chan struct{})}
	}
	p := c.current
	p.inside++
	c.mu.Unlock()

	step()

	c.mu.Lock()
	p.inside--
	isLast := p.inside == 0
	c.mu.Unlock()
	if !isLast {
		select {
		case <-p.leave:
		case <-time.After(convoyPatience):
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current == p { // stragglers do not hold up the next party
		c.current = nil
		close(p.leave)
	}
}
