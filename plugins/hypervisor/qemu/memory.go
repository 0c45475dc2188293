package qemu

import (
	"errors"
	"fmt"
	"iter"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/layer"
)

// maxRanges is the most that one process_vm call takes.
const maxRanges = 1024

// mapping is the guest's memory in QEMU's address space: its snapshot's file, mapped privately.
type mapping struct {
	pid           int
	address, size int64
}

// findMapping looks for the one private file mapping of the guest's size.
func findMapping(pid int, size int64) (mapping, error) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		return mapping{}, err
	}
	for line := range strings.Lines(string(maps)) {
		if !strings.Contains(line, " rw-p 00000000 ") {
			continue
		}
		var start, end, inode uint64
		var device string
		_, err := fmt.Sscanf(line, "%x-%x rw-p 00000000 %s %d", &start, &end, &device, &inode)
		if err == nil && inode != 0 && end-start == uint64(size) {
			return mapping{pid, int64(start), size}, nil
		}
	}
	return mapping{}, errors.New("QEMU has no mapping of the guest's memory")
}

// transfer reads or writes the extents, whose bytes follow each other in buffer.
func (m mapping) transfer(call func(int, []unix.Iovec, []unix.RemoteIovec, uint) (int, error), extents []layer.Extent, buffer []byte) error {
	for batch := range slices.Chunk(extents, maxRanges) {
		remote := make([]unix.RemoteIovec, len(batch))
		for i, extent := range batch {
			if extent.Offset < 0 || extent.Length <= 0 || extent.End() > m.size {
				return fmt.Errorf("%d bytes at %d are outside the guest's memory", extent.Length, extent.Offset)
			}
			remote[i] = unix.RemoteIovec{Base: uintptr(m.address + extent.Offset), Len: int(extent.Length)}
		}
		total := layer.Total(batch)
		n, err := call(m.pid, []unix.Iovec{{Base: &buffer[0], Len: uint64(total)}}, remote, 0)
		if err == nil && int64(n) != total {
			err = unix.EFAULT
		}
		if errors.Is(err, unix.EPERM) {
			err = fmt.Errorf("%w (kernel.yama.ptrace_scope forbids it)", err)
		}
		if err != nil {
			return fmt.Errorf("reaching QEMU's memory: %w", err)
		}
		buffer = buffer[total:]
	}
	return nil
}

func readPatches(patches []layer.Piece) ([]byte, error) {
	reader, err := layer.NewReader(patches)
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	content := make([]byte, 0, layer.TotalOf(patches))
	for _, extent := range layer.Extents(patches) {
		start := len(content)
		content = content[:start+int(extent.Length)]
		if _, err := reader.ReadAt(content[start:], extent.Offset); err != nil {
			return nil, err
		}
	}
	return content, nil
}

func (m mapping) copyTo(target *os.File, extents []layer.Extent) error {
	buffer := make([]byte, 1<<20)
	for batch := range batches(extents, int64(len(buffer))) {
		if err := m.transfer(unix.ProcessVMReadv, batch, buffer); err != nil {
			return err
		}
		if err := scatter(target, batch, buffer); err != nil {
			return err
		}
	}
	return nil
}

// scatter writes the extents, whose bytes follow each other in data.
func scatter(target *os.File, extents []layer.Extent, data []byte) error {
	for _, extent := range extents {
		if _, err := target.WriteAt(data[:extent.Length], extent.Offset); err != nil {
			return err
		}
		data = data[extent.Length:]
	}
	return nil
}

// batches cuts extents into runs of at most limit bytes.
func batches(extents []layer.Extent, limit int64) iter.Seq[[]layer.Extent] {
	return func(yield func([]layer.Extent) bool) {
		var batch []layer.Extent
		left := limit
		for _, extent := range extents {
			for extent.Length > 0 {
				taken := min(extent.Length, left)
				batch = append(batch, layer.Extent{Offset: extent.Offset, Length: taken})
				extent = layer.Extent{Offset: extent.Offset + taken, Length: extent.Length - taken}
				if left -= taken; left == 0 {
					if !yield(batch) {
						return
					}
					batch, left = nil, limit
				}
			}
		}
		yield(batch)
	}
}
