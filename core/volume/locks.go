package volume

import (
	"bytes"
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// maxLocks is for each mount of a sandbox.
const maxLocks = 1024

// lock is a range of a file, with both ends included. Owners of different grants are never the same.
type lock struct {
	File      fileID `json:"file"`
	Handle    uint64 `json:"handle"`
	Owner     uint64 `json:"owner"`
	Start     uint64 `json:"start"`
	End       uint64 `json:"end"`
	Exclusive bool   `json:"exclusive,omitempty"`
	Flock     bool   `json:"flock,omitempty"`
	// alone is set on a wanted lock that any lock on the file from another mount stands in the way of.
	alone bool
}

func lockOf(call *wire.VolumeCall, file fileID) (lock, error) {
	asked := call.GetLock()
	if asked.GetStart() > asked.GetEnd() || asked.GetEnd() > math.MaxInt64 || asked.GetType() > unix.F_UNLCK {
		return lock{}, unix.EINVAL
	}
	// SQLite's WAL mode takes this file for shared memory, which it is not between guests. Two at once would lose commits.
	isWALIndex := bytes.HasSuffix(call.GetNode().GetPath(), []byte("-shm")) && !asked.GetFlock()
	return lock{file, call.GetHandle(), asked.GetOwner(), asked.GetStart(), asked.GetEnd(), asked.GetType() == unix.F_WRLCK, asked.GetFlock(), isWALIndex}, nil
}

func (l lock) overlaps(other lock) bool {
	return l.File == other.File && l.Flock == other.Flock && l.Start <= other.End && other.Start <= l.End
}

// obstacle needs the directory's mu.
func (g *grant) obstacle(wanted lock) *wire.VolumeLock {
	for _, other := range g.grants {
		for _, held := range other.locks {
			if wanted.alone && other != g && held.File == wanted.File {
				return &wire.VolumeLock{Type: unix.F_WRLCK, End: math.MaxInt64}
			} else if held.overlaps(wanted) && (held.Exclusive || wanted.Exclusive) && (other != g || held.Owner != wanted.Owner) {
				found := &wire.VolumeLock{Type: unix.F_RDLCK, Start: held.Start, End: held.End}
				if held.Exclusive {
					found.Type = unix.F_WRLCK
				}
				return found
			}
		}
	}
	return nil
}

func (g *grant) testLock(wanted lock) *wire.VolumeLock {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.obstacle(wanted)
}

// setLock replaces what the owner has in the range.
func (g *grant) setLock(wanted lock, unlock bool) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	var locks []lock
	for _, held := range g.locks {
		if held.Owner != wanted.Owner || !held.overlaps(wanted) {
			locks = append(locks, held)
			continue
		}
		if before := held; held.Start < wanted.Start {
			before.End = wanted.Start - 1
			locks = append(locks, before)
		}
		if after := held; held.End > wanted.End {
			after.Start = wanted.End + 1
			locks = append(locks, after)
		}
	}
	if !unlock {
		if g.obstacle(wanted) != nil {
			if wanted.Flock { // as on Linux, or two that both want more would wait for ever
				g.locks = locks
			}
			return unix.EAGAIN
		}
		locks = append(locks, wanted)
	}
	if len(locks) > maxLocks {
		return unix.ENOLCK
	}
	g.locks = locks
	return nil
}

func (g *grant) dropLocks(match func(lock) bool) (dropped bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	had := len(g.locks)
	g.locks = slices.DeleteFunc(g.locks, match)
	return len(g.locks) < had
}
