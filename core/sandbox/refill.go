package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"runtime"
	"sync"
	"time"

	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
)

const (
	// headStart lets a child that was just handed out give its first answer before its successor competes with it.
	headStart = 100 * time.Millisecond
	// refillRetry follows a lack of room, or a failure.
	refillRetry = 5 * time.Second
)

var errNoRoom = errors.New("the host has no memory to spare")

// open starts the work in the background.
func (p *pool) open() {
	ctx, cancel := context.WithCancel(context.Background())
	var working sync.WaitGroup
	working.Go(func() { p.watchSnapshots(ctx) })
	working.Go(func() { p.keepFull(ctx) })
	p.stop = func() { cancel(); working.Wait() }
}

func (p *pool) close() {
	p.stop()
	p.trim(nil)
}

// refill is for after a start, which may have used a spare or a blank.
func (p *pool) refill() {
	if p.inUse.Load() {
		p.wake()
	}
}

func (p *pool) wake() {
	select {
	case p.due <- struct{}{}:
	default:
	}
}

func (p *pool) watchSnapshots(ctx context.Context) {
	for ctx.Err() == nil {
		events, cancel := p.m.parts.Events.Subscribe(tenant.Admin)
		p.wake()
		for open := true; open; {
			select {
			case change, more := <-events:
				if _, isSnapshot := change.Subject.(snapshot.Summary); isSnapshot {
					p.wake()
				}
				open = more
			case <-ctx.Done():
				open = false
			}
		}
		cancel()
	}
}

func (p *pool) keepFull(ctx context.Context) {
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
func (p *pool) fill(ctx context.Context) bool {
	for rest := headStart; ; rest = 0 {
		if !p.awaitLull(ctx, rest) {
			return true
		}
		wanted := p.m.parts.Snapshots.Pools(p.m.parts.PoolSize)
		p.inUse.Store(len(wanted) > 0)
		p.trim(wanted)
		lacking := p.lacking(wanted, max(1, runtime.GOMAXPROCS(0)/2))
		if len(lacking) == 0 {
			return p.addBlanks(ctx, blanksFor(wanted))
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

// awaitLull returns false if ctx ends before callers have left half the turns at starting VMs free.
func (p *pool) awaitLull(ctx context.Context, rest time.Duration) bool {
	for ; ; rest = headStart {
		select {
		case <-time.After(rest):
		case <-ctx.Done():
			return false
		}
		if taken, size := p.m.starting.Load(); taken < size/2 {
			return ctx.Err() == nil
		}
	}
}

func blanksFor(wanted map[string]snapshot.Pooled) (count int) {
	for _, pooled := range wanted {
		count += pooled.Size
	}
	return min(count, 2*runtime.GOMAXPROCS(0))
}

func (p *pool) addBlanks(ctx context.Context, count int) bool {
	for runner := p.m.parts.Runner; runner.Prelaunched() < count && p.awaitLull(ctx, 0); {
		if err := runner.Prelaunch(ctx); err != nil {
			slog.Warn("starting a VMM ahead", "error", err)
			return false
		}
	}
	return true
}

func (p *pool) trim(wanted map[string]snapshot.Pooled) {
	for more := true; more; {
		more = p.remove(func(sp *spare, place int) bool { return place >= wanted[sp.manifest.ID].Size })
	}
	if err := p.m.parts.Runner.TrimPrelaunched(context.Background(), blanksFor(wanted)); err != nil {
		slog.Error("removing a VMM that was started ahead", "error", err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.faults, func(id string, _ error) bool { return wanted[id].Size == 0 })
}

// lacking names a snapshot for each of the next spares. Those that have just failed come last, so they hold up no other.
func (p *pool) lacking(wanted map[string]snapshot.Pooled, most int) (ids []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, failed := range []bool{false, true} {
		for id, pooled := range wanted {
			if fault := p.faults[id]; (fault != nil) == failed && !errors.Is(fault, errBusySnapshot) {
				for count := len(p.spares[id]); count < pooled.Size && len(ids) < most; count++ {
					ids = append(ids, id)
				}
			}
		}
	}
	return ids
}

func (p *pool) add(ctx context.Context, snapshotID string) error {
	var sp *spare
	err := errNoRoom
	if room := p.m.parts.Gate.AdmitWarm(); room != nil {
		sp, err = p.m.newSpare(ctx, snapshotID, room)
	}
	p.mu.Lock()
	if err != nil && p.faults[snapshotID] == nil && ctx.Err() == nil {
		slog.Warn("a pool is not being filled", "snapshot", snapshotID, "reason", err)
	}
	if p.faults[snapshotID] = err; err == nil {
		p.spares[snapshotID] = append(p.spares[snapshotID], sp)
		sp.instance.OnDeath(func(string) {
			if p.remove(func(other *spare, _ int) bool { return other == sp }) {
				p.wake()
			}
		})
	}
	p.mu.Unlock()
	p.giveWay()
	return err
}
