package qemu

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// From the kernel's pagemap documentation.
const (
	pageSize    = 4096
	entrySize   = 8
	pagePresent = 1 << 63
	pageSwapped = 1 << 62
	pageIsFile  = 1 << 61
)

// captureMemory reads the pages that the guest has written out of QEMU's private
// mapping. They count from the boot or load, not from the last capture.
func captureMemory(v *vmm.VMM, path string, full bool) (extents []layer.Extent, err error) {
	address, err := findMapping(v.Pid(), v.MemoryBytes)
	if err != nil {
		return nil, err
	}
	if extents, err = writtenPages(v.Pid(), address, v.MemoryBytes); err != nil {
		return nil, err
	}
	process, err := os.Open(fmt.Sprintf("/proc/%d/mem", v.Pid()))
	if err != nil {
		return nil, fmt.Errorf("reading QEMU's memory (does kernel.yama.ptrace_scope forbid it?): %w", err)
	}
	defer process.Close()
	err = layer.Create(path, v.MemoryBytes, func(target *os.File) error {
		if full {
			if err := copyMapped(target, v.Path(vmm.MemoryFile)); err != nil {
				return err
			}
		}
		buffer := make([]byte, 1<<20)
		for _, extent := range extents {
			pages := io.NewSectionReader(process, address+extent.Offset, extent.Length)
			if _, err := io.CopyBuffer(io.NewOffsetWriter(target, extent.Offset), pages, buffer); err != nil {
				return err
			}
		}
		if full {
			extents, err = layer.DataExtents(target)
		}
		return err
	})
	return extents, err
}

func copyMapped(target *os.File, path string) error {
	mapped, err := os.Open(path)
	if err != nil {
		return err
	}
	defer mapped.Close()
	extents, err := layer.DataExtents(mapped)
	if err != nil {
		return err
	}
	return layer.Copy(target, mapped, extents...)
}

// findMapping returns the address of the one private file mapping of the guest's size.
func findMapping(pid int, size int64) (int64, error) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		return 0, err
	}
	for line := range strings.Lines(string(maps)) {
		var start, end, offset, inode uint64
		var access, device string
		_, err := fmt.Sscanf(line, "%x-%x %s %x %s %d", &start, &end, &access, &offset, &device, &inode)
		if err == nil && access == "rw-p" && offset == 0 && inode != 0 && end-start == uint64(size) {
			return int64(start), nil
		}
	}
	return 0, errors.New("QEMU has no mapping of the guest's memory")
}

// writtenPages finds the pages that are no longer the file's, in memory or swapped out.
func writtenPages(pid int, address, size int64) ([]layer.Extent, error) {
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
	if err != nil {
		return nil, err
	}
	defer pagemap.Close()
	var extents []layer.Extent
	buffer := make([]byte, 32768*entrySize)
	for offset := int64(0); offset < size; {
		entries := buffer[:min(int64(len(buffer)), (size-offset)/pageSize*entrySize)]
		if _, err := pagemap.ReadAt(entries, (address+offset)/pageSize*entrySize); err != nil {
			return nil, err
		}
		for ; len(entries) > 0; entries, offset = entries[entrySize:], offset+pageSize {
			if entry := binary.LittleEndian.Uint64(entries); entry&(pagePresent|pageSwapped) != 0 && entry&pageIsFile == 0 {
				extents = layer.Append(extents, layer.Extent{Offset: offset, Length: pageSize})
			}
		}
	}
	return extents, nil
}
