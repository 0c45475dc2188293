package history

import (
	"math"
	"slices"
)

type checkpoint struct {
	index int
	tag   string
}

// Thin returns the tags of the checkpoints that are over the budget, and forgets them. The newer
// half of the budget goes to the last steps. The rest are the first, and ones ever further apart.
func (l *Log) Thin(budget int, exists func(tag string) bool) (dropped []string) {
	defer l.lock()()
	l.checkpoints = slices.DeleteFunc(l.checkpoints, func(c checkpoint) bool { return !exists(c.tag) })
	for len(l.checkpoints) > budget {
		at := leastMissed(l.checkpoints, (budget+1)/2)
		dropped = append(dropped, l.checkpoints[at].tag)
		l.checkpoints = slices.Delete(l.checkpoints, at, at+1)
	}
	return dropped
}

// leastMissed chooses, from all but the newest, the one that leaves the smallest gap for its age.
func leastMissed(all []checkpoint, newest int) (chosen int) {
	least, now := math.Inf(1), all[len(all)-1].index
	for i := 1; i < len(all)-max(newest, 1); i++ {
		if loss := float64(all[i+1].index-all[i-1].index) / float64(now-all[i].index); loss < least {
			least, chosen = loss, i
		}
	}
	return chosen
}
