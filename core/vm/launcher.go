package vm

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/base/reconcile"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/vm/admission"
	"github.com/forkd/forkd/core/vm/backend"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// longestSlot ends the slot of a start that drags on, so that guests that hang cannot hold up all others.
const longestSlot = 10 * time.Second

// Admitter hands out reservations. It is the host's admission controller, or a cluster's wrapper of that.
type Admitter interface {
	Admit(ctx context.Context, request admission.Request) ([]*admission.Reservation, error)
	Grow(ctx context.Context, reservation *admission.Reservation, use admission.Use) error
}

// Pool keeps warm VMs, which use capacity only while no caller needs it.
type Pool interface {
	// GiveWay is called before each start, and Refill after each batch.
	GiveWay()
	Refill()
}

// Launcher admits, starts, counts and removes every VM: those of sandboxes, of the pool, of builds, and those that read a snapshot's files.
type Launcher struct {
	Admitter
	Controller *admission.Controller
	Reconciler *reconcile.Reconciler
	// Groups is needed only for instances with limits.
	Groups cgroup.Host
	Jails  Jails
	// Pool may be nil.
	Pool Pool
	// MaxSpares bounds the empty VMMs that are kept for the next restores.
	MaxSpares int

	backends *backend.Set
	images   *image.Store
	homes    *homes
	spares   spareVMMs
	// starting has a slot for each VM that is being started.
	starting *admission.FairSemaphore
	stopping convoy
	// charged has the memory files that were read lately.
	charged sync.Map

	mu       sync.Mutex
	accounts map[string]account
}

// NewLauncher keeps a directory for each instance in dir.
func NewLauncher(backends *backend.Set, images *image.Store, dir string, controller *admission.Controller, reconciler *reconcile.Reconciler) *Launcher {
	// A start is mostly CPU. More at once would only make each guest's clock arrive later.
	slots := 2 * runtime.GOMAXPROCS(0)
	l := &Launcher{
		Admitter: controller, Controller: controller, Reconciler: reconciler, backends: backends, images: images,
		starting: admission.NewFairSemaphore(slots, slots), accounts: map[string]account{},
	}
	l.homes, l.spares.launcher = newHomes(dir, &l.Groups), l
	return l
}

// Close removes what was kept for later VMs. Those that run are not affected.
func (l *Launcher) Close() {
	l.spares.close()
	l.homes.spares.Close()
}

// Batch is VMs of one owner that start from one origin.
type Batch struct {
	// Reservations has one for each VM. The caller releases them whatever happens: a VM that runs keeps its own alive.
	Reservations []*admission.Reservation
	// Use is what each VM counts for.
	Use    admission.Use
	Limits cgroup.Limits
	Rates  Rates
	// Origin is called once for many VMs, and again if they take long.
	Origin func(context.Context) (Origin, error)
	// Ready, if set, prepares the guest of the VM with an index.
	Ready func(ctx context.Context, index int, inst *Instance) error

	// Warm VMs run already, and take the first places. Checkout is Ready for them. One that fails is replaced by a new VM.
	Warm     []*Instance
	Checkout func(ctx context.Context, index int, inst *Instance) error
}

// Launch starts a batch in parallel. It returns when all are ready, or with an error and none.
func (l *Launcher) Launch(ctx context.Context, batch Batch) ([]*Instance, error) {
	if l.Pool != nil && !batch.Reservations[0].IsWarm() {
		defer l.Pool.Refill()
	}
	began := time.Now()
	instances, origin := make([]*Instance, len(batch.Reservations)), l.origins(ctx, batch)
	group, starting := errgroup.WithContext(ctx)
	_, slots := l.starting.Load()
	group.SetLimit(slots) // so that a large batch does not stand before all its owner's later calls
	// The first ones start at once, and the others are prepared while they wait.
	ahead := make([]*prepared, max(slots, len(batch.Warm)))
	for i := range instances {
		if i == len(ahead) {
			ahead = append(ahead, l.prepareWave(starting, min(waveSize, len(instances)-i), origin)...)
		}
		own := ahead[i]
		group.Go(func() (err error) {
			defer l.discardUnused(ctx, own)
			if i < len(batch.Warm) {
				instances[i] = l.checkOut(starting, batch, i)
			}
			if err = context.Cause(starting); err == nil && instances[i] == nil {
				instances[i], err = l.launchOne(starting, batch, i, origin, own)
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, DestroyAll(ctx, instances, err)
	}
	if started := instances[len(batch.Warm):]; len(started) > 0 && started[0].tracking == fromHead && !batch.Reservations[0].IsWarm() {
		l.spares.restock(spareKind{batch.Limits, batch.Rates}, len(started), time.Since(began))
	}
	return instances, nil
}

// Start is Launch for one VM that needs nothing done to its guest.
func (l *Launcher) Start(ctx context.Context, reservation *admission.Reservation, use admission.Use, origin Origin) (*Instance, error) {
	instances, err := l.Launch(ctx, Batch{
		Reservations: []*admission.Reservation{reservation}, Use: use, Limits: origin.Limits, Rates: origin.Rates,
		Origin: func(context.Context) (Origin, error) { return origin, nil },
	})
	if err != nil {
		return nil, err
	}
	return instances[0], nil
}

// DestroyAll removes the instances that are not nil, and returns cause with any further errors.
func DestroyAll(ctx context.Context, instances []*Instance, cause error) error {
	errs := []error{cause}
	for _, inst := range instances {
		if inst != nil {
			errs = append(errs, inst.Destroy(ctx, cause))
		}
	}
	return errors.Join(errs...)
}

func (l *Launcher) launchOne(ctx context.Context, batch Batch, index int, origins func() (Origin, error), ahead *prepared) (*Instance, error) {
	reservation := batch.Reservations[index]
	if !reservation.IsWarm() { // the pool waits until IsBusy is false
		done, err := l.awaitSlot(ctx, reservation.Owner())
		if err != nil {
			return nil, err
		}
		defer done()
	}
	origin, err := origins()
	if err != nil {
		return nil, err
	}
	inst, err := l.startOne(ctx, origin, claim{reservation, batch.Use, batch.Limits}, ahead)
	if err != nil {
		return nil, err
	}
	if batch.Ready != nil {
		if err := batch.Ready(ctx, index, inst); err != nil {
			return nil, errors.Join(l.BlameLimit(inst.ID, err), inst.Destroy(ctx, err))
		}
	}
	l.countUp(inst)
	return inst, nil
}

// checkOut moves a warm VM to the caller's reservation, or else removes it and returns nil.
func (l *Launcher) checkOut(ctx context.Context, batch Batch, index int) *Instance {
	inst := batch.Warm[index]
	l.count(inst.ID, claim{batch.Reservations[index], batch.Use, batch.Limits})
	var limiting errgroup.Group
	limiting.Go(func() error { return l.homes.limit(inst.ID, batch.Limits) })
	if err := errors.Join(batch.Checkout(ctx, index, inst), limiting.Wait()); err != nil {
		slog.Debug("a warm VM could not be checked out", "error", errors.Join(err, inst.Destroy(ctx, err)))
		return nil
	}
	l.countUp(inst)
	return inst
}

// awaitSlot shares out among the owners the CPUs that starting a VM needs.
func (l *Launcher) awaitSlot(ctx context.Context, owner string) (done func(), err error) {
	end, err := l.starting.Acquire(ctx, owner)
	if err != nil {
		return nil, err
	}
	if l.Pool != nil {
		l.Pool.GiveWay()
	}
	if err := l.Controller.CheckFree(); err != nil {
		end()
		return nil, err
	}
	overdue := time.AfterFunc(longestSlot, end)
	return func() {
		overdue.Stop()
		end()
	}, nil
}

// IsBusy reports whether callers are using half the slots for starting VMs, or more.
func (l *Launcher) IsBusy() bool {
	taken, size := l.starting.Load()
	return taken >= size/2
}

// originFreshness is well within the minute for which a view of memory can be opened.
const originFreshness = 10 * time.Second

func (l *Launcher) origins(ctx context.Context, batch Batch) func() (Origin, error) {
	var mu sync.Mutex
	var origin Origin
	var resolved time.Time
	var err error
	return func() (Origin, error) {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(resolved) > originFreshness {
			origin, err = batch.Origin(ctx)
			if origin.Limits, origin.Rates = batch.Limits, batch.Rates; err == nil && batch.Limits.MemoryMiB != 0 {
				l.chargeShared(origin.Memory, batch.Limits.MemoryMiB)
			}
			resolved = time.Now()
		}
		return origin, err
	}
}
