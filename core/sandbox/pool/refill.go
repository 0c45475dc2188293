package pool

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"runtime"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
)

const (
	// headStart lets a child that was just checked out give its first answer before its successor competes with it.
	headStart = 100 * time.Millisecond
	// refillRetry follows a lack of capacity, or a failure.
	refillRetry = 5 * time.Second
)

var errNoCapacity = errors.New("the host has no memory to spare")

// Refill is for after a start, which may have used a warm VM.
func (p *Pool) Refill() {
	select {
	case p.due <- struct{}{}:
	default:
	}
}

func (p *Pool) watchSnapshots(ctx context.Context) {
	for ctx.Err() == nil { // it subscribes again after it has fallen behind
		events, cancel := p.m.Events.Subscribe(tenant.Admin)
		stop := context.AfterFunc(ctx, cancel)
		p.Refill()
		for change := range events {
			if _, isSnapshot := change.Subject.(snapshot.Summary); isSnapshot {
				p.Refill()
			}
		}
		stop()
	}
}

func (p *Pool) keepFull(ctx context.Context) {
	var retry <-chan time.Time
	for {
		select {
		case <-p.due:
		case <-retry:
		case <-ctx.Done():
			return
		}
		if retry = nil; !p.fill(ctx) {
			retry = time.After(refillRetry)
		}
	}
}

// fill reports false if it should be tried again later. It leaves half the CPUs to calls.
func (p *Pool) fill(ctx context.Context) bool {
	for rest := headStart; ; rest = 0 {
		if !p.awaitLull(ctx, rest) {
			return true
		}
		wanted := p.wanted()
		p.trim(wanted)
		lacking := p.lacking(wanted, max(1, runtime.GOMAXPROCS(0)/2))
		if len(lacking) == 0 {
			return true
		}
		outcomes := make(chan error)
		for _, id := range lacking {
			go func() { outcomes <- p.add(ctx, id) }()
		}
		progress := false
		for range lacking {
			err := <-outcomes
			progress = progress || err == nil || errors.Is(err, errBusySnapshot)
		}
		if !progress {
			return false
		}
	}
}

// awaitLull returns false if ctx ends before callers have left half the slots for starting VMs free.
func (p *Pool) awaitLull(ctx context.Context, rest time.Duration) bool {
	for ; ctxutil.Sleep(ctx, rest) == nil; rest = headStart {
		if !p.m.Launcher.IsBusy() {
			return true
		}
	}
	return false
}

func (p *Pool) trim(wanted map[string]snapshot.Pooled) {
	p.removeAll(func(w *warmVM, place int) bool { return place >= wanted[w.Snapshot.ID].Size })
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.faults, func(id string, _ error) bool { return wanted[id].Size == 0 })
}

// lacking names a snapshot for each of the next warm VMs. Those that have just failed come last, so they hold up no other.
func (p *Pool) lacking(wanted map[string]snapshot.Pooled, most int) (ids []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, failed := range []bool{false, true} {
		for id, pooled := range wanted {
			if fault := p.faults[id]; (fault != nil) == failed && !errors.Is(fault, errBusySnapshot) {
				for count := len(p.warm[id]); count < pooled.Size && len(ids) < most; count++ {
					ids = append(ids, id)
				}
			}
		}
	}
	return ids
}

func (p *Pool) add(ctx context.Context, snapshotID string) error {
	var w *warmVM
	err := errNoCapacity
	if reservation := p.m.Launcher.Controller.AdmitWarm(); reservation != nil {
		w, err = p.start(ctx, snapshotID, reservation)
		reservation.Release()
	}
	p.mu.Lock()
	// Under auto, a snapshot that is busy and a host that is full are nobody's mistake.
	expected := p.usualSize == config.AutoPool && (errors.Is(err, errBusySnapshot) || errors.Is(err, errNoCapacity))
	if err != nil && !expected && p.faults[snapshotID] == nil && ctx.Err() == nil {
		slog.Warn("a pool is not being filled", "snapshot", snapshotID, "reason", err)
	}
	if p.faults[snapshotID] = err; err == nil {
		p.warm[snapshotID] = append(p.warm[snapshotID], w)
		w.Instance.OnDeath(func() {
			if p.remove(func(other *warmVM, _ int) bool { return other == w }) {
				p.Refill()
			}
		})
	}
	p.mu.Unlock()
	p.GiveWay()
	return err
}
