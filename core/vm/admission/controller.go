// Package admission decides which VMs may start: within their owner's quota, while the host has capacity, and in a fair order.
package admission

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
)

// pollInterval is how often a queue looks for capacity that no released reservation has announced.
const pollInterval = 250 * time.Millisecond

// Options are what a Controller works with.
type Options struct {
	// Quota is called under the Controller's lock.
	Quota func(owner string) tenant.Quota
	// CheckDisk refuses new sandboxes to an owner that is past its disk quota.
	CheckDisk func(owner string) error
	Memory    Memory
	// MaxQueued is the most requests that one owner may have waiting.
	MaxQueued int
}

// Controller hands out a reservation for each VM. Its lock is taken after any other but the tenants'.
type Controller struct {
	options Options

	mu           sync.Mutex
	accounts     map[string]*account
	reservations map[*Reservation]struct{}
	// starting counts the reservations whose VM is not up yet.
	starting int
	grants   uint64
	// warm counts the warm VMs, and warmBytes their private memory.
	warm      int
	warmBytes int64
	poll      *time.Timer
	// preempter is nil until the sandboxes are known. preempting is set while it works for the queue.
	preempter  Preempter
	preempting bool
	// checked is the free memory that CheckFree last measured.
	checked   int64
	checkedAt time.Time
}

type account struct {
	used         Use
	reservations int
	queue        []*waiter
	// lastGrant orders owners whose shares are equal.
	lastGrant uint64
}

// Request asks for reservations: all or none.
type Request struct {
	Owner string
	Count int
	Each  Use
	// Wait is how long it may queue.
	Wait time.Duration
}

type waiter struct {
	Request
	granted chan []*Reservation
}

// NewController returns a controller with no reservation taken.
func NewController(options Options) *Controller {
	return &Controller{options: options, accounts: map[string]*account{}, reservations: map[*Reservation]struct{}{}}
}

func (c *Controller) account(owner string) *account {
	if c.accounts[owner] == nil {
		c.accounts[owner] = &account{}
	}
	return c.accounts[owner]
}

// Admit returns the reservations, which the caller releases. A refusal is OverQuota, or Unavailable for a full host.
func (c *Controller) Admit(ctx context.Context, request Request) ([]*Reservation, error) {
	if request.Each.Sandboxes > 0 {
		if err := c.options.CheckDisk(request.Owner); err != nil {
			return nil, err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if request.Wait <= 0 {
		return c.admitPreempting(ctx, request)
	} else if c.isHopeless(request) {
		return c.admitNow(request)
	}
	a, w := c.account(request.Owner), &waiter{request, make(chan []*Reservation, 1)}
	if len(a.queue) >= c.options.MaxQueued {
		return nil, errdefs.OverQuota.Errorf("%d calls are waiting for capacity already, which is the limit (limits.queued)", len(a.queue))
	}
	a.queue = append(a.queue, w)
	c.dispatch()

	c.mu.Unlock()
	var reservations []*Reservation
	select {
	case reservations = <-w.granted:
	case <-ctx.Done():
	case <-time.After(request.Wait):
	}
	c.mu.Lock()

	if reservations != nil {
		return reservations, nil
	}
	place := slices.Index(a.queue, w)
	if place < 0 { // granted at the last moment
		return <-w.granted, nil
	}
	a.queue = slices.Delete(a.queue, place, place+1)
	defer c.dispatch()
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	reservations, err := c.admitNow(request)
	if err != nil {
		return nil, fmt.Errorf("after waiting %s (wait_secs): %w", request.Wait, err)
	}
	return reservations, nil
}

// isHopeless reports whether a request would not fit even if nothing else ran.
func (c *Controller) isHopeless(request Request) bool {
	return c.CheckQuota(request.Owner, Use{}, request.total()) != nil || !c.options.Memory.couldHold(request.Count)
}

func (r Request) total() Use { return Use{}.plus(r.Each, r.Count) }

// admitNow has the rules for each request, first or after a wait. It leaves the capacity that an owner with a better claim is waiting for.
func (c *Controller) admitNow(request Request) ([]*Reservation, error) {
	if err := c.CheckQuota(request.Owner, c.account(request.Owner).used, request.total()); err != nil {
		return nil, err
	}
	vacancies := c.vacancies()
	if w := c.next(); w != nil && w.Owner != request.Owner && c.share(w.Request) <= c.share(request) {
		vacancies -= w.Count
	}
	if request.Count > vacancies {
		return nil, c.options.Memory.errFull(max(vacancies, 0), request.Count)
	}
	return c.grant(request), nil
}

// share is how many VMs an owner would have with the request granted.
func (c *Controller) share(request Request) int {
	return c.account(request.Owner).reservations + request.Count
}

// next returns whose turn it is: of the first in each owner's queue, the one with the smallest share.
// So a flood never passes a modest owner, and a huge request holds up nobody who has less.
func (c *Controller) next() (best *waiter) {
	for owner, a := range c.accounts {
		if len(a.queue) == 0 || c.CheckQuota(owner, a.used, a.queue[0].total()) != nil {
			continue
		}
		w := a.queue[0]
		if best == nil {
			best = w
		} else if ahead := c.share(best.Request) - c.share(w.Request); ahead > 0 || (ahead == 0 && a.lastGrant < c.accounts[best.Owner].lastGrant) {
			best = w
		}
	}
	return best
}

func (c *Controller) dispatch() {
	// What a starting VM will occupy is not known yet. Those who can wait allow it a second reserve.
	for w := c.next(); w != nil && w.Count <= c.vacancies()-c.starting; w = c.next() {
		a := c.accounts[w.Owner]
		a.queue = a.queue[1:]
		w.granted <- c.grant(w.Request)
	}
	c.preemptForQueue()
	waiting := false
	for owner, a := range c.accounts {
		if waiting = waiting || len(a.queue) > 0; a.reservations == 0 && len(a.queue) == 0 {
			delete(c.accounts, owner)
		}
	}
	if waiting && c.poll == nil {
		c.poll = time.AfterFunc(pollInterval, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.poll = nil
			c.dispatch()
		})
	}
}

func (c *Controller) grant(request Request) []*Reservation {
	a, reservations := c.account(request.Owner), make([]*Reservation, request.Count)
	c.grants++
	a.used, a.reservations, a.lastGrant = a.used.plus(request.Each, request.Count), a.reservations+request.Count, c.grants
	c.starting += request.Count
	for i := range reservations {
		reservations[i] = &Reservation{controller: c, owner: request.Owner, use: request.Each, holders: 1}
		c.reservations[reservations[i]] = struct{}{}
	}
	return reservations
}

func (c *Controller) free(r *Reservation) {
	if r.freed = true; r.warm {
		c.warm, c.warmBytes = c.warm-1, c.warmBytes-r.private
		return
	}
	delete(c.reservations, r)
	if r.pid == 0 {
		c.starting--
	}
	r.resize(Use{})
	c.account(r.owner).reservations--
}

// Adopt is Admit for a VM that runs already, and so cannot be refused.
func (c *Controller) Adopt(owner string, use Use) *Reservation {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.grant(Request{Owner: owner, Count: 1, Each: use})[0]
}

// Standing is what one owner has and waits for.
type Standing struct {
	Use
	Queued int
}

// Standing describes one owner.
func (c *Controller) Standing(owner string) Standing {
	c.mu.Lock()
	defer c.mu.Unlock()
	if a := c.accounts[owner]; a != nil {
		return Standing{a.used, len(a.queue)}
	}
	return Standing{}
}
