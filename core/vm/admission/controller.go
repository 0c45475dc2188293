// Package admission decides which VMs may start: within their owner's quota, while the host has room, and in a fair order.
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

// pollInterval is how often a queue looks for room that no released seat has announced.
const pollInterval = 250 * time.Millisecond

// Options are what a Gate works with.
type Options struct {
	// Quota is called under the Gate's lock.
	Quota  func(owner string) tenant.Quota
	Memory Memory
	// MaxQueued is the most requests that one owner may have waiting.
	MaxQueued int
}

// Controller hands out a seat for each VM. Its lock is taken after any other but the tenants'.
type Controller struct {
	options Options

	mu       sync.Mutex
	accounts map[string]*account
	seats    map[*Reservation]struct{}
	// starting counts the seats whose VM is not up yet.
	starting int
	grants   uint64
	// spares counts the Spares, and spareBytes their private memory.
	spares     int
	spareBytes int64
	poll       *time.Timer
}

type account struct {
	used  Use
	seats int
	queue []*waiter
	// lastGrant orders owners whose shares are equal.
	lastGrant uint64
}

// Request asks for seats: all or none.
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

// NewController returns a gate with no seat taken.
func NewController(options Options) *Controller {
	return &Controller{options: options, accounts: map[string]*account{}, seats: map[*Reservation]struct{}{}}
}

func (g *Controller) account(owner string) *account {
	if g.accounts[owner] == nil {
		g.accounts[owner] = &account{}
	}
	return g.accounts[owner]
}

// Admit returns the seats, which the caller releases. A refusal is OverQuota, or Unavailable for a full host.
func (g *Controller) Admit(ctx context.Context, request Request) ([]*Reservation, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if request.Wait <= 0 || g.isHopeless(request) {
		return g.admitNow(request)
	}
	a, w := g.account(request.Owner), &waiter{request, make(chan []*Reservation, 1)}
	if len(a.queue) >= g.options.MaxQueued {
		return nil, errdefs.OverQuota.Errorf("%d calls are waiting for room already, which is the limit (limits.queued)", len(a.queue))
	}
	a.queue = append(a.queue, w)
	g.dispatch()

	g.mu.Unlock()
	var seats []*Reservation
	select {
	case seats = <-w.granted:
	case <-ctx.Done():
	case <-time.After(request.Wait):
	}
	g.mu.Lock()

	if seats != nil {
		return seats, nil
	}
	place := slices.Index(a.queue, w)
	if place < 0 { // granted at the last moment
		return <-w.granted, nil
	}
	a.queue = slices.Delete(a.queue, place, place+1)
	defer g.dispatch()
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	seats, err := g.admitNow(request)
	if err != nil {
		return nil, fmt.Errorf("after waiting %s (wait_secs): %w", request.Wait, err)
	}
	return seats, nil
}

// isHopeless reports whether a request would not fit even if nothing else ran.
func (g *Controller) isHopeless(request Request) bool {
	return g.CheckQuota(request.Owner, Use{}, request.total()) != nil || !g.options.Memory.couldHold(request.Count)
}

func (r Request) total() Use { return Use{}.plus(r.Each, r.Count) }

// admitNow leaves the room that an owner with a better claim is waiting for.
func (g *Controller) admitNow(request Request) ([]*Reservation, error) {
	if err := g.CheckQuota(request.Owner, g.account(request.Owner).used, request.total()); err != nil {
		return nil, err
	}
	room := g.room()
	if w := g.next(); w != nil && w.Owner != request.Owner && g.share(w.Request) <= g.share(request) {
		room -= w.Count
	}
	if request.Count > room {
		return nil, g.options.Memory.errFull(max(room, 0), request.Count)
	}
	return g.grant(request), nil
}

// share is how many VMs an owner would have with the request granted.
func (g *Controller) share(request Request) int {
	return g.account(request.Owner).seats + request.Count
}

// next returns whose turn it is: of the first in each owner's queue, the one with the smallest share.
// So a flood never passes a modest owner, and a huge request holds up nobody who has less.
func (g *Controller) next() (best *waiter) {
	for owner, a := range g.accounts {
		if len(a.queue) == 0 || g.CheckQuota(owner, a.used, a.queue[0].total()) != nil {
			continue
		}
		w := a.queue[0]
		if best == nil {
			best = w
		} else if ahead := g.share(best.Request) - g.share(w.Request); ahead > 0 || (ahead == 0 && a.lastGrant < g.accounts[best.Owner].lastGrant) {
			best = w
		}
	}
	return best
}

func (g *Controller) dispatch() {
	// What a starting VM will occupy is not known yet. Those who can wait allow it a second reserve.
	for w := g.next(); w != nil && w.Count <= g.room()-g.starting; w = g.next() {
		a := g.accounts[w.Owner]
		a.queue = a.queue[1:]
		w.granted <- g.grant(w.Request)
	}
	waiting := false
	for owner, a := range g.accounts {
		if waiting = waiting || len(a.queue) > 0; a.seats == 0 && len(a.queue) == 0 {
			delete(g.accounts, owner)
		}
	}
	if waiting && g.poll == nil {
		g.poll = time.AfterFunc(pollInterval, func() {
			g.mu.Lock()
			defer g.mu.Unlock()
			g.poll = nil
			g.dispatch()
		})
	}
}

func (g *Controller) grant(request Request) []*Reservation {
	a, seats := g.account(request.Owner), make([]*Reservation, request.Count)
	g.grants++
	a.used, a.seats, a.lastGrant = a.used.plus(request.Each, request.Count), a.seats+request.Count, g.grants
	g.starting += request.Count
	for i := range seats {
		seats[i] = &Reservation{gate: g, owner: request.Owner, use: request.Each}
		g.seats[seats[i]] = struct{}{}
	}
	return seats
}

// Adopt gives a seat to a VM that runs already.
func (g *Controller) Adopt(owner string, use Use) *Reservation {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.grant(Request{Owner: owner, Count: 1, Each: use})[0]
}

// Standing is what one owner has and waits for.
type Standing struct {
	Use
	Queued int
}

// Standing describes one owner.
func (g *Controller) Standing(owner string) Standing {
	g.mu.Lock()
	defer g.mu.Unlock()
	if a := g.accounts[owner]; a != nil {
		return Standing{a.used, len(a.queue)}
	}
	return Standing{}
}
