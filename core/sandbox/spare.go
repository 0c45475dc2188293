package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
	"github.com/forkd/forkd/core/volume"
)

// spare is a child that is its own machine already, with its link closed. It is on no record, so a crash leaves it to be swept.
type spare struct {
	// id is that of the sandbox that it will be.
	id           string
	manifest     *snapshot.Manifest
	instance     *vm.Instance
	room         *admission.WarmReservation
	privateBytes int64
}

var errBusySnapshot = errors.New("commands or code were running in it, and would run on before anybody had asked for a child")

// A spare goes through the motions of a first call, whose page faults its user is then spared.
const (
	rehearsalTimeout = time.Minute
	rehearsedCode    = "repr(0.5)"
	rehearsedNumpy   = "(lambda np: float(np.random.rand(9, 9).sum()))(__import__('numpy'))"
)

// newSpare takes over the room.
func (m *Manager) newSpare(ctx context.Context, snapshotID string, room *admission.WarmReservation) (sp *spare, err error) {
	sp = &spare{id: m.newID(), room: room}
	if sp.manifest, err = m.parts.Snapshots.AcquireID(snapshotID); err != nil {
		room.Release()
		return nil, err
	}
	origin, err := m.origins(ctx, sp.manifest, false, m.parts.Runner.UnsetLimits())()
	if err == nil {
		sp.instance, err = m.parts.Runner.Start(ctx, origin)
	}
	if err == nil {
		err = sp.prepare(ctx)
	}
	if err != nil {
		m.discard(sp)
		return nil, err
	}
	sp.privateBytes = room.Occupy(sp.instance.Pid)
	return sp, nil
}

func (sp *spare) prepare(ctx context.Context) error {
	g, manifest := sp.instance.Guest, sp.manifest
	pong, err := g.Survey(ctx)
	if err != nil {
		return err
	}
	// An old agent cannot tell, and a build leaves none of its commands running.
	if pong.GetBusy() || (pong.Busy == nil && manifest.Inputs == "") {
		return errBusySnapshot
	}
	if err := sp.instance.Renew(ctx, guest.Identity{Hostname: sp.id, Reseed: true, HasVolumes: true}); err != nil {
		return err
	}
	ignored := new(guest.Capture).Sink()
	_, err = g.Run(ctx, guest.Command{Args: guest.Shell(":"), Env: manifest.Env, Dir: manifest.Dir, User: manifest.User, Timeout: rehearsalTimeout}, ignored)
	if err == nil && pong.GetInterpreterPid() != 0 {
		code := guest.Code{Source: rehearsedCode, Env: manifest.Env, Dir: manifest.Dir, User: manifest.User, Timeout: rehearsalTimeout}
		if pong.GetNumpyVersion() != "" {
			code.Source = rehearsedNumpy
		}
		_, err = g.Eval(ctx, code, ignored)
	}
	return err
}

// suits reports whether the spare can become a sandbox like this one.
func (sp *spare) suits(like Record) bool {
	limit := like.Limits.MemoryMiB << 20
	return like.Reseed && like.Rates == (vm.Rates{}) && (limit == 0 || limit > sp.privateBytes+sp.privateBytes/4)
}

func (m *Manager) discard(sp *spare) {
	ctx := context.Background()
	defer sp.room.Release()
	if sp.instance != nil {
		if err := sp.instance.Destroy(ctx, errors.New("it has left the pool")); err != nil {
			slog.Error("removing a VM of the pool", "error", err)
			return
		}
	}
	m.parts.Snapshots.Release(ctx, sp.manifest.Hold())
}

// handOut makes the spare the record's sandbox, or else removes it and returns nil. Its requests to the guest travel together.
func (m *Manager) handOut(ctx context.Context, sp *spare, record *Record) *vm.Instance {
	taken, inst := *record, sp.instance
	taken.ID, taken.Pooled = sp.id, true
	taken.setEnv(guest.MergeEnv(sp.manifest.Env, taken.OwnEnv))
	var steps errgroup.Group
	steps.Go(func() error {
		return inst.Renew(ctx, guest.Identity{Woken: true, HasVolumes: len(taken.Volumes) > 0, Attended: taken.Family.Limit > 0})
	})
	steps.Go(func() error { return volume.MountIn(ctx, inst.Guest, taken.Volumes, false) })
	steps.Go(func() error { return m.parts.Runner.Limit(inst.ID, taken.Limits) })
	if err := errors.Join(m.openLink(ctx, inst, taken, true), steps.Wait()); err != nil {
		slog.Debug("a child of the pool was not handed out", "error", errors.Join(err, inst.Destroy(ctx, err)))
		return nil
	}
	m.point(&taken, inst, sp.manifest, true)
	*record = taken
	return inst
}
