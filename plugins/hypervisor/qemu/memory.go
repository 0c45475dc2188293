package qemu

import (
	"iter"
	"os"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// mapping is the guest's memory in QEMU's address space, where it is one region.
type mapping struct {
	pid           int
	address, size int64
}

func findMapping(pid int, size int64) (mapping, error) {
	regions, err := vmm.FindRegions(pid, size)
	if err != nil {
		return mapping{}, err
	}
	return mapping{pid, regions[0].Address, size}, nil
}

// read fills buffer with the extents, one after the other.
func (m mapping) read(extents []layer.Extent, buffer []byte) error {
	return vmm.Region{Extent: layer.Extent{Length: m.size}, Pid: m.pid, Address: m.address}.Transfer(unix.ProcessVMReadv, extents, buffer)
}

func (m mapping) copyTo(target *os.File, extents []layer.Extent) error {
	buffer := make([]byte, 1<<20)
	for batch := range batches(extents, int64(len(buffer))) {
		if err := m.read(batch, buffer); err != nil {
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
