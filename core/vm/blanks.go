package vm

import (
	"context"
	"errors"
	"sync"
)

// blanks are instances that have their cgroups, link and empty VMM, and can take any snapshot.
type blanks struct {
	mu  sync.Mutex
	ids []string
}

// take returns "" if none fits. Rates are set at a VMM's launch, and a boot would gain nothing.
func (b *blanks) take(origin Origin) string {
	if origin.Memory == nil || origin.Rates != (Rates{}) {
		return ""
	}
	return b.takeBeyond(0)
}

func (b *blanks) takeBeyond(keep int) (id string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.ids) > keep {
		id, b.ids = b.ids[0], b.ids[1:]
	}
	return id
}

// Blanks returns how many are ready.
func (r *Runner) Blanks() int {
	r.blanks.mu.Lock()
	defer r.blanks.mu.Unlock()
	return len(r.blanks.ids)
}

// AddBlank does ahead what it can of the next Start.
func (r *Runner) AddBlank(caller context.Context) error {
	ctx, cancel := uninterrupted(caller)
	defer cancel()
	id, err := r.newFolder()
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

// TrimBlanks removes all but keep.
func (r *Runner) TrimBlanks(ctx context.Context, keep int) (err error) {
	for id := r.blanks.takeBeyond(keep); id != ""; id = r.blanks.takeBeyond(keep) {
		err = errors.Join(err, r.Remove(ctx, id))
	}
	return err
}
