package vm

import (
	"context"
	"errors"
	"sync"

	"github.com/forkd/forkd/core/plugin/hypervisor"
)

// waveSize is how many VMs of a batch are prepared together.
const waveSize = 32

// prepared is an instance of a batch that has its directory, cgroups, link and disk, and no VMM yet.
type prepared struct {
	id, disk string
	launch   *hypervisor.LaunchRequest
	// err is for its start to report.
	err  error
	used bool
}

// prepareWave makes its calls to the plugins all at once, which costs far less CPU than making them between the starts of guests.
// It returns nils if it can do nothing ahead.
func (l *Launcher) prepareWave(caller context.Context, count int, origins func() (Origin, error)) []*prepared {
	wave := make([]*prepared, count)
	if caller.Err() != nil || !l.backends.Storage.Info.GetSharesBlocks() { // a disk that is copied takes long enough to need a slot
		return wave
	}
	origin, err := origins()
	if err != nil {
		return wave
	}
	ctx, cancel := uninterrupted(caller)
	defer cancel()
	forEach := func(step func(*prepared) error) {
		var all sync.WaitGroup
		for _, p := range wave {
			if p.err == nil {
				all.Go(func() { p.err = step(p) })
			}
		}
		all.Wait()
	}
	for i := range wave {
		wave[i] = &prepared{}
		wave[i].id, wave[i].err = l.newDir()
	}
	forEach(func(p *prepared) (err error) {
		p.launch, err = l.prepareLaunch(ctx, p.id, origin.Limits, origin.Rates)
		return err
	})
	forEach(func(p *prepared) (err error) {
		p.disk, err = l.createDisk(ctx, p.id, origin)
		return err
	})
	return wave
}

// discardUnused takes nil too. A failure is retried.
func (l *Launcher) discardUnused(ctx context.Context, p *prepared) {
	if p != nil && !p.used {
		_ = l.Remove(ctx, p.id, nil)
	}
}

// A pre-launched instance has its cgroups, its link and an empty VMM, and can take any snapshot.

// takePrelaunched returns "" if there is none.
func (l *Launcher) takePrelaunched() string {
	select {
	case id := <-l.prelaunched:
		return id
	default:
		return ""
	}
}

// Prelaunch does ahead what it can of one more start, unless so many are ready. It reports whether it did. Calls must not overlap.
func (l *Launcher) Prelaunch(caller context.Context, wanted int) (added bool, err error) {
	if len(l.prelaunched) >= min(wanted, cap(l.prelaunched)) {
		return false, nil
	}
	ctx, cancel := uninterrupted(caller)
	defer cancel()
	id, err := l.newDir()
	if err == nil {
		err = l.launchVMM(ctx, id, l.UnsetLimits(), Rates{})
	}
	if err != nil {
		return false, errors.Join(err, l.Remove(ctx, id, nil))
	}
	l.prelaunched <- id
	return true, nil
}

// TrimPrelaunched removes all but keep. A failure is retried.
func (l *Launcher) TrimPrelaunched(keep int) {
	for len(l.prelaunched) > keep {
		if id := l.takePrelaunched(); id != "" {
			_ = l.Remove(context.Background(), id, nil)
		}
	}
}
