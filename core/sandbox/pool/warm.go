package pool

import (
	"context"
	"errors"
	"time"

	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
)

type warmVM struct {
	sandbox.WarmVM
	privateBytes int64
}

var errBusySnapshot = errors.New("commands or code were running in it, and would run on before anybody had asked for a child")

// A warm VM goes through the motions of a first call, whose page faults its user is then spared.
const (
	rehearsalTimeout = time.Minute
	rehearsedCode    = "repr(0.5)"
	rehearsedNumpy   = "(lambda np: float(np.random.rand(9, 9).sum()))(__import__('numpy'))"
)

func (p *Pool) start(ctx context.Context, snapshotID string, reservation *admission.Reservation) (_ *warmVM, err error) {
	w, catalog := &warmVM{WarmVM: sandbox.WarmVM{ID: p.m.NewID()}}, p.m.Snapshots
	if w.Snapshot, err = catalog.AcquireID(snapshotID); err != nil {
		return nil, err
	}
	instances, err := p.m.Launcher.Launch(ctx, vm.Batch{
		Reservations: []*admission.Reservation{reservation}, Limits: p.m.Launcher.UnsetLimits(), Ready: w.prepare,
		Origin: func(ctx context.Context) (vm.Origin, error) { return catalog.Origin(ctx, w.Snapshot, false, 1) },
	})
	if err != nil {
		catalog.Release(ctx, w.Snapshot.Ref())
		return nil, err
	}
	w.Instance, w.privateBytes = instances[0], reservation.PrivateBytes()
	return w, nil
}

func (w *warmVM) prepare(ctx context.Context, _ int, inst *vm.Instance) error {
	g, manifest := inst.Guest, w.Snapshot
	pong, err := g.Survey(ctx)
	if err != nil {
		return err
	}
	if pong.GetBusy() {
		return errBusySnapshot
	}
	if err := inst.Renew(ctx, guest.Identity{Hostname: w.ID, Reseed: true, HasVolumes: true}); err != nil {
		return err
	}
	// Only a build leaves a guest whose state is known.
	if manifest.Remakeable {
		if err := rehearse(ctx, g, manifest, pong); err != nil || manifest.Recipe.IsEmpty() {
			return err
		}
	}
	// A server, or a thread of the user's, must not run on before anybody has asked for a child.
	return inst.Pause(ctx)
}

func rehearse(ctx context.Context, g *guest.Client, manifest *snapshot.Manifest, pong *wire.Pong) error {
	ignored := new(guest.Capture).Sink()
	_, err := g.Run(ctx, guest.Command{Args: guest.Shell(":"), Env: manifest.Env, Dir: manifest.Dir, User: manifest.User, Timeout: rehearsalTimeout}, ignored)
	if err == nil && pong.GetInterpreterPid() != 0 {
		code := guest.Code{Source: rehearsedCode, Env: manifest.Env, Dir: manifest.Dir, User: manifest.User, Timeout: rehearsalTimeout}
		if pong.GetNumpyVersion() != "" {
			code.Source = rehearsedNumpy
		}
		_, err = g.Eval(ctx, code, ignored)
	}
	return err
}

func canBeWarm(like sandbox.Record) bool { return like.Reseed && like.Rates == (vm.Rates{}) }

// suits reports whether the VM can become a sandbox like this one.
func (w *warmVM) suits(like sandbox.Record) bool {
	limit := like.Limits.MemoryMiB << 20
	return canBeWarm(like) && (limit == 0 || limit > w.privateBytes+w.privateBytes/4)
}

func (p *Pool) discard(w *warmVM) {
	ctx := context.Background()
	w.Instance.Abandon(errors.New("it has left the pool"))
	_ = p.m.Launcher.Remove(ctx, w.Instance.ID, func() { p.m.Snapshots.Release(ctx, w.Snapshot.Ref()) }) // which is retried
}
