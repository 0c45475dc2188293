// Package cowdisk is a writable disk on top of a chain of layers, which it never copies.
//
// Writes go to a sparse overlay file, and a seal only starts the next overlay. A disk's directory holds:
//
//	disk.json    its size, its chain, and the first overlay that the chain lacks
//	N.data       overlay N
//	N.blocks     the journal of which blocks that holds
//	N.seal-NAME  an empty file: the seal NAME covers the overlays below N
package cowdisk

import (
	"errors"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/layer"
)

// Base is the content of a chain.
type Base interface {
	io.ReaderAt
	io.Closer
	// Sync makes the content durable. It is quick if that is so already.
	Sync() error
}

// Disk can be read, written and synced at any time. Its other calls must not overlap with each other.
type Disk struct {
	dir  string
	size int64

	// syncMu comes before mu. It keeps files open while they are synced, without holding up reads, writes or a seal.
	syncMu       sync.Mutex
	recordSynced bool

	mu   sync.RWMutex
	base Base
	// overlays and seals are in order, the oldest first.
	overlays []*overlay
	seals    []seal
	// current is the number of the overlay that takes writes. The first write creates it.
	current int
	closed  bool
	// recent has the blocks written since BeginDiscard, and is nil outside a discard.
	recent blockSet
}

// Size is fixed.
func (d *Disk) Size() int64 { return d.size }

// IsPristine reports whether the directory has nothing but the record that Create wrote.
func (d *Disk) IsPristine() bool {
	names, err := fsutil.Names(d.dir)
	return err == nil && d.current == 0 && slices.Equal(names, []string{recordFile})
}

// ReadAt reads a range within the size.
func (d *Disk) ReadAt(buffer []byte, offset int64) (int, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if d.closed {
		return 0, os.ErrClosed
	}
	if err := d.read(buffer, offset); err != nil {
		return 0, err
	}
	return len(buffer), nil
}

func (d *Disk) read(buffer []byte, offset int64) error {
	for len(buffer) > 0 {
		source, end := d.sourceOf(offset), offset+int64(len(buffer))
		next := blockStart(offset) + blockSize
		for next < end && d.sourceOf(next) == source {
			next += blockSize
		}
		length := min(next, end) - offset
		if _, err := source.ReadAt(buffer[:length], offset); err != nil {
			return err
		}
		buffer, offset = buffer[length:], offset+length
	}
	return nil
}

func (d *Disk) sourceOf(offset int64) io.ReaderAt {
	for _, o := range slices.Backward(d.overlays) {
		if o.blocks.has(offset) {
			return o.data
		}
	}
	return d.base
}

// WriteAt writes a range within the size. Once it returns, the data outlives this process.
func (d *Disk) WriteAt(data []byte, offset int64) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return 0, os.ErrClosed
	}
	if d.writable() == nil {
		fresh, err := createOverlay(d.dir, d.current, d.size, "")
		if err != nil {
			return 0, err
		}
		d.overlays = append(d.overlays, fresh)
	}
	if d.recent != nil {
		d.recent.add(layer.Extent{Offset: offset, Length: int64(len(data))})
	}
	blocks, err := d.wholeBlocks(data, offset)
	if err == nil {
		err = d.writable().write(blocks, blockStart(offset))
	}
	if err != nil {
		return 0, err
	}
	return len(data), nil
}

// wholeBlocks surrounds data with the rest of its first and last block.
func (d *Disk) wholeBlocks(data []byte, offset int64) ([]byte, error) {
	end := offset + int64(len(data))
	from, to := blockStart(offset), min(blockStart(end+blockSize-1), d.size)
	if from == offset && to == end {
		return data, nil
	}
	blocks := make([]byte, to-from)
	copy(blocks[offset-from:], data)
	return blocks, errors.Join(d.read(blocks[:offset-from], from), d.read(blocks[end-from:], end))
}

// Close closes the files and the base, and leaves the directory.
func (d *Disk) Close() error {
	d.syncMu.Lock()
	defer d.syncMu.Unlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	err := d.base.Close()
	for _, o := range d.overlays {
		err = errors.Join(err, o.close())
	}
	d.overlays, d.closed = nil, true
	return err
}
