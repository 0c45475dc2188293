// Package freepages finds the pages that a Linux guest had free, in its saved memory. The kernel's own records in that memory say
// which they are, so the answer is exact for the instant of the capture, which no answer from a running guest could be.
//
// The memory is untrusted. The work is bounded by its size, and a wrong record can only make the answer wrong.
package freepages

import (
	"encoding/binary"
	"errors"
	"io"
	"slices"

	"github.com/forkd/forkd/core/layer"
)

const (
	pageSize = 4096
	// maxOrder is that of the largest free block, which has 1<<maxOrder pages and is aligned to that.
	maxOrder  = 10
	blockSize = pageSize << maxOrder
	// leastRun keeps small gaps from splitting a layer into very many extents.
	leastRun = 32 << 10
	// gapEnd is where memory goes on after the gap for devices.
	gapEnd = 4 << 30
)

// Memory is a guest's, as a VMM saves it: without the gap.
type Memory struct {
	io.ReaderAt
	// HighBytes of its Size lie beyond the gap.
	Size, HighBytes int64
}

var errOutside = errors.New("the kernel's records point outside its memory")

func (m Memory) lowBytes() int64 { return m.Size - m.HighBytes }

func (m Memory) addressOf(offset int64) int64 {
	if offset < m.lowBytes() {
		return offset
	}
	return offset - m.lowBytes() + gapEnd
}

// read takes a physical address.
func (m Memory) read(buffer []byte, address int64) error {
	offset, end := address, m.lowBytes()
	if address >= gapEnd {
		offset, end = address-gapEnd+m.lowBytes(), m.Size
	}
	if offset < 0 || offset > end-int64(len(buffer)) {
		return errOutside
	}
	_, err := m.ReadAt(buffer, offset)
	return err
}

// Find returns the free ranges in and around some sorted extents. vmcoreinfo is the physical address of the note in which the kernel describes itself.
func Find(m Memory, vmcoreinfo int64, among []layer.Extent) (free []layer.Extent, err error) {
	if m.HighBytes < 0 || m.HighBytes > m.Size || m.lowBytes() > gapEnd || (m.HighBytes > 0 && m.lowBytes()%blockSize != 0) {
		return nil, errors.New("the guest's memory is not laid out as it says")
	}
	k, err := openKernel(m, vmcoreinfo)
	if err != nil {
		return nil, err
	}
	records := make([]byte, k.recordSize<<maxOrder)
	for _, extent := range layer.Widen(among, blockSize) {
		for block := extent.Offset; block < min(extent.End(), m.Size); block += blockSize {
			if err := k.readVirtual(records, k.records+uint64(m.addressOf(block)/pageSize*k.recordSize)); err != nil {
				return nil, err
			}
			for page := int64(0); page < 1<<maxOrder; {
				count := k.freeFrom(records, page)
				if count > 0 {
					free = layer.Append(free, layer.Extent{Offset: block + page*pageSize, Length: count * pageSize})
				}
				page += max(count, 1)
			}
		}
	}
	return slices.DeleteFunc(free, func(run layer.Extent) bool { return run.Length < leastRun }), nil
}

// freeFrom returns how many pages the free block has that begins at a page, or 0.
func (k *kernel) freeFrom(records []byte, page int64) int64 {
	field := func(page, offset int64) []byte { return records[page*k.recordSize+offset:] }
	order := binary.LittleEndian.Uint64(field(page, k.orderAt))
	if binary.LittleEndian.Uint32(field(page, k.typeAt)) != k.buddy || order > maxOrder || page%(1<<order) != 0 {
		return 0
	}
	// A CPU may have been stopped between writing the type and the order.
	for each := page; each < page+1<<order; each++ {
		if binary.LittleEndian.Uint32(field(each, k.referencesAt)) != 0 {
			return 0
		}
	}
	return 1 << order
}
