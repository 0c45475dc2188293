package pool

import (
	"maps"
	"sync"
	"time"
)

const (
	// demandPeriod is how far back demand counts. A pool that nobody uses is gone within two.
	demandPeriod = 30 * time.Second
	// All pools that follow demand together take one part in memoryShare of the free memory, at warmBytes for each VM.
	memoryShare, warmBytes = 16, 64 << 20
	// maxWarm bounds the CPU that a burst of spawns can make a large host spend on its next one.
	maxWarm = 64
	// maxCopied takes its place where each VM has a copy of its snapshot's disk.
	maxCopied = 2
)

// demand sizes the pools under `pool_size: auto`. Its lock is taken after any other.
type demand struct {
	// shrunk is called after each period.
	shrunk func()
	most   int

	mu      sync.Mutex
	recent  map[string]*usage
	ticking bool
}

// usage is of one snapshot.
type usage struct {
	size int
	// asked counts the children of this period.
	asked int
}

// note is told how many children a spawn wanted, and how many of those were not ready.
// One spawn says little about the next, so a pool grows past one only from the second on.
func (d *demand) note(snapshotID string, asked, missed int, freeBytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	u := d.recent[snapshotID]
	if u == nil {
		u, missed = &usage{}, 1
		d.recent[snapshotID] = u
	}
	room := min(d.most, int(freeBytes/memoryShare/warmBytes))
	for _, other := range d.recent {
		room -= other.size
	}
	u.asked += asked
	if u.size += max(0, min(missed, room)); u.size == 0 && missed > 0 {
		d.takeOneFor(u)
	}
	if !d.ticking {
		d.ticking = true
		time.AfterFunc(demandPeriod, d.tick)
	}
}

// takeOneFor keeps one busy snapshot from taking all the room.
func (d *demand) takeOneFor(needy *usage) {
	for _, other := range d.recent {
		if other.size > 1 {
			other.size, needy.size = other.size-1, 1
			return
		}
	}
}

func (d *demand) tick() {
	defer d.shrunk()
	d.mu.Lock()
	defer d.mu.Unlock()
	maps.DeleteFunc(d.recent, func(_ string, u *usage) bool { return u.asked == 0 })
	for _, u := range d.recent {
		u.size, u.asked = min(u.size, u.asked), 0
	}
	if d.ticking = len(d.recent) > 0; d.ticking {
		time.AfterFunc(demandPeriod, d.tick)
	}
}

func (d *demand) forget(snapshotID string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.recent, snapshotID)
}

func (d *demand) sizeOf(snapshotID string) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	if u := d.recent[snapshotID]; u != nil {
		return u.size
	}
	return 0
}
