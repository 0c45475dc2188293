package admission

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
)

// preemptAtOnce bounds the VMs that are being paused for one caller, or for the queue.
const preemptAtOnce = 4

// Preempter frees memory by pausing VMs whose owners have allowed that.
type Preempter interface {
	// Count is how many such VMs run, idle or not. It is called under the Controller's lock.
	Count() int
	// Preempt pauses the one that has been idle longest, and reports whether there was any.
	Preempt(ctx context.Context) bool
}

// SetPreempter names who is asked when the host is full.
func (c *Controller) SetPreempter(p Preempter) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.preempter = p
}

func (c *Controller) preemptible() int {
	if c.preempter == nil {
		return 0
	}
	return c.preempter.Count()
}

// VacanciesByPreempting is Capacity's Vacancies if every preemptible VM were idle.
func (c *Controller) VacanciesByPreempting() *int {
	vacancies := c.Capacity().Vacancies
	c.mu.Lock()
	defer c.mu.Unlock()
	if vacancies != nil {
		*vacancies += c.preemptible()
	}
	return vacancies
}

// admitPreempting is admitNow that tries again for as long as idle VMs give way.
func (c *Controller) admitPreempting(ctx context.Context, request Request) ([]*Reservation, error) {
	for {
		reservations, err := c.admitNow(request)
		if !errors.Is(err, ErrFull) || c.preemptible() == 0 || c.isHopeless(request) {
			return reservations, err
		} else if !c.preempt(ctx, request.Count-c.vacancies()) {
			return c.admitNow(request) // another caller may have paused them all
		}
	}
}

// preemptForQueue needs mu. When nothing is idle, the queue's poll comes back to it.
func (c *Controller) preemptForQueue() {
	if c.preempting || c.preemptible() == 0 {
		return
	}
	w := c.next()
	if w == nil || w.Count <= c.vacancies() {
		return
	}
	lacking := w.Count + len(c.accounts[w.Owner].queue) - 1 - c.vacancies()
	c.preempting = true
	go func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		paused := c.preempt(context.Background(), lacking)
		if c.preempting = false; paused {
			c.dispatch()
		}
	}()
}

// preempt needs mu, and lets go of it meanwhile.
func (c *Controller) preempt(ctx context.Context, count int) bool {
	preempter := c.preempter
	c.mu.Unlock()
	defer c.mu.Lock()
	var paused atomic.Bool
	var pausing sync.WaitGroup
	for range min(max(count, 1), preemptAtOnce) {
		pausing.Go(func() { paused.CompareAndSwap(false, preempter.Preempt(ctx)) })
	}
	pausing.Wait()
	return paused.Load()
}
