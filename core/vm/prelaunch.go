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
func (r *Runner) Prelaunched() int {
	r.blanks.mu.Lock()
	defer r.blanks.mu.Unlock()
	return len(r.blanks.ids)
}

// Prelaunch does ahead what it can of the next Start.
func (r *Runner) Prelaunch(caller context.Context) error {
	ctx, cancel := uninterrupted(caller)
	defer cancel()
	id, err := r.newDir()
	if err == nil {
		err = r.launch(ctx, id, r.UnsetLimits(), Rates{})
	}
	if err != nil {
		return errors.Join(err, r.Remove(ctx, id))
	}
	r.blanks.mu.Lock()
	defer r.blanks.mu.Unlock()
	r.blanks.ids = append(r.blanks.ids, id)
	return nil
}

// TrimPrelaunched removes all but keep.
func (r *Runner) TrimPrelaunched(ctx context.Context, keep int) (err error) {
	for id := r.blanks.takeBeyond(keep); id != ""; id = r.blanks.takeBeyond(keep) {
		err = errors.Join(err, r.Remove(ctx, id))
	}
	return err
}
