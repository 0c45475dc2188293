package vm

import (
	"context"
	"errors"
	"sync"
)

// prelaunched are instances that have their cgroups, link and empty VMM, and can take any snapshot.
type prelaunched struct {
	mu  sync.Mutex
	ids []string
}

// take returns "" if none fits. Rates are set at a VMM's launch, and a boot would gain nothing.
func (b *prelaunched) take(origin Origin) string {
	if origin.Memory == nil || origin.Rates != (Rates{}) {
		return ""
	}
	return b.takeBeyond(0)
}

func (b *prelaunched) takeBeyond(keep int) (id string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.ids) > keep {
		id, b.ids = b.ids[0], b.ids[1:]
	}
	return id
}

// Prelaunched returns how many are ready.
func (l *Launcher) Prelaunched() int {
	l.prelaunched.mu.Lock()
	defer l.prelaunched.mu.Unlock()
	return len(l.prelaunched.ids)
}

// Prelaunch does ahead what it can of the next launch.
func (l *Launcher) Prelaunch(caller context.Context) error {
	ctx, cancel := uninterrupted(caller)
	defer cancel()
	id, err := l.newDir()
	if err == nil {
		err = l.launchVMM(ctx, id, l.UnsetLimits(), Rates{})
	}
	if err != nil {
		return errors.Join(err, l.Remove(ctx, id, nil))
	}
	l.prelaunched.mu.Lock()
	defer l.prelaunched.mu.Unlock()
	l.prelaunched.ids = append(l.prelaunched.ids, id)
	return nil
}

// TrimPrelaunched removes all but keep.
func (l *Launcher) TrimPrelaunched(ctx context.Context, keep int) (err error) {
	for id := l.prelaunched.takeBeyond(keep); id != ""; id = l.prelaunched.takeBeyond(keep) {
		err = errors.Join(err, l.Remove(ctx, id, nil))
	}
	return err
}
