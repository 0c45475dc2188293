package qemu

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/layer"
)

// From the kernel's pagemap documentation.
const (
	pageSize = 4096

	entrySize    = 8
	entryPresent = 1 << 63
	entrySwapped = 1 << 62
	entryIsFile  = 1 << 61

	pagemapScan = 0xc0606610
	scanProtect = 1 << 0
	scanWritten = 1 << 1
	scanIsFile  = 1 << 2
	scanPresent = 1 << 3
	scanSwapped = 1 << 4
)

// writtenPages finds the pages that are no longer the file's, in memory or swapped out.
func (m mapping) writtenPages() ([]layer.Extent, error) { return m.pages(0, 0) }

// changedPages is writtenPages for those since forgetChanges, in a mapping that is tracked.
func (m mapping) changedPages() ([]layer.Extent, error) { return m.pages(0, scanWritten) }

func (m mapping) forgetChanges() error {
	_, err := m.pages(scanProtect, scanWritten)
	return err
}

func (m mapping) pages(flags, required uint64) ([]layer.Extent, error) {
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", m.pid))
	if err != nil {
		return nil, err
	}
	defer pagemap.Close()
	extents, err := m.scan(pagemap, flags, required)
	if errors.Is(err, unix.ENOTTY) { // before Linux 6.7
		return m.readEntries(pagemap)
	}
	return extents, err
}

// scan costs what the guest has touched, and not its size.
func (m mapping) scan(pagemap *os.File, flags, required uint64) (extents []layer.Extent, err error) {
	regions := make([]struct{ start, end, categories uint64 }, 4096)
	var pinner runtime.Pinner
	pinner.Pin(&regions[0])
	defer pinner.Unpin()
	request := struct {
		size, flags, start, end, walkEnd, regions, count, maxPages uint64
		inverted, required, anyOf, returned                        uint64
	}{
		flags: flags, start: uint64(m.address), end: uint64(m.address + m.size),
		regions: uint64(uintptr(unsafe.Pointer(&regions[0]))), count: uint64(len(regions)),
		inverted: scanIsFile, required: scanIsFile | required, anyOf: scanPresent | scanSwapped,
	}
	request.size = uint64(unsafe.Sizeof(request))
	for request.start < request.end {
		found, _, errno := unix.Syscall(unix.SYS_IOCTL, pagemap.Fd(), pagemapScan, uintptr(unsafe.Pointer(&request)))
		if errno == unix.EINTR {
			continue
		} else if errno != 0 {
			return nil, errno
		}
		request.start = request.walkEnd
		for _, region := range regions[:found] {
			extents = layer.Append(extents, layer.Extent{Offset: int64(region.start) - m.address, Length: int64(region.end - region.start)})
			request.start = max(request.start, region.end) // so that no page is ever listed twice
		}
	}
	return extents, nil
}

func (m mapping) readEntries(pagemap *os.File) (extents []layer.Extent, err error) {
	buffer := make([]byte, 32768*entrySize)
	for offset := int64(0); offset < m.size; {
		entries := buffer[:min(int64(len(buffer)), (m.size-offset)/pageSize*entrySize)]
		if _, err := pagemap.ReadAt(entries, (m.address+offset)/pageSize*entrySize); err != nil {
			return nil, err
		}
		for ; len(entries) > 0; entries, offset = entries[entrySize:], offset+pageSize {
			if entry := binary.LittleEndian.Uint64(entries); entry&(entryPresent|entrySwapped) != 0 && entry&entryIsFile == 0 {
				extents = layer.Append(extents, layer.Extent{Offset: offset, Length: pageSize})
			}
		}
	}
	return extents, nil
}
