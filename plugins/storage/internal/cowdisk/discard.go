package cowdisk

import (
	"github.com/forkd/forkd/core/layer"
)

// A guest goes on writing while it says which blocks are free. A block that it has taken since is either among
// those written since BeginDiscard, or still to be written.

func (o *overlay) live() blockSet { return o.blocks.without(o.discarded) }

// writable returns the overlay that takes writes, if there is one yet. It needs mu.
func (d *Disk) writable() *overlay {
	if last := len(d.overlays) - 1; last >= 0 && d.overlays[last].number == d.current {
		return d.overlays[last]
	}
	return nil
}

// BeginDiscard returns what was stored since the last seal, and starts to note the writes that follow.
func (d *Disk) BeginDiscard() []layer.Extent {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.recent = (blockSet{}); d.writable() == nil {
		return nil
	}
	return d.writable().live().extents(d.size)
}

// Discard frees the whole blocks in sorted ranges, except those written since BeginDiscard. After a seal it does nothing.
func (d *Disk) Discard(free []layer.Extent) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	recent, o := d.recent, d.writable()
	if d.recent = nil; recent == nil || o == nil {
		return nil
	}
	if o.discarded == nil {
		o.discarded = blockSet{}
	}
	stored := o.live().without(recent).extents(d.size)
	for _, dead := range layer.Subtract(stored, layer.Subtract(stored, free)) {
		from, to := blockStart(dead.Offset+blockSize-1), blockStart(dead.End())
		if from >= to {
			continue
		}
		blocks := layer.Extent{Offset: from, Length: to - from}
		if err := layer.Punch(o.data, blocks); err != nil {
			return err
		}
		o.discarded.add(blocks)
	}
	return nil
}
