package vm

import (
	"context"
	"errors"
)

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
