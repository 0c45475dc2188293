package layers

import (
	"maps"
	"slices"
	"sync"

	"github.com/forkd/forkd/core/layer"
)

const (
	pageSize = 4096
	// wakingReads is how many of a view's first reads tell what a guest needs on waking.
	wakingReads = 1024
	// maxWanted is 32 MiB, for which every new view pays. maxOnce bounds the pages that only one has read.
	maxWanted, maxOnce = 8192, 65536
)

// workingSet is the pages that children of one base need first. Each view has a page cache of its own,
// and filling that in bulk costs a fraction of a guest's faults. It is only a hint, and is never stored.
type workingSet struct {
	mu sync.Mutex
	// A page is wanted when it is read a second time.
	once, wanted map[int64]bool
}

func newWorkingSet() *workingSet {
	return &workingSet{once: map[int64]bool{}, wanted: map[int64]bool{}}
}

func (w *workingSet) note(read layer.Extent) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.once) >= maxOnce {
		clear(w.once)
	}
	if len(w.wanted) >= maxWanted { // what is still needed soon comes back
		clear(w.wanted)
	}
	for page := read.Offset / pageSize; page < read.End()/pageSize; page++ {
		if w.once[page] {
			w.wanted[page] = true
		}
		w.once[page] = true
	}
}

func (w *workingSet) extents() (extents []layer.Extent) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, page := range slices.Sorted(maps.Keys(w.wanted)) {
		extents = layer.Append(extents, layer.Extent{Offset: page * pageSize, Length: pageSize})
	}
	return extents
}
