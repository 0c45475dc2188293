package vmm

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/layer"
)

// maxRanges is the most that one process_vm call takes.
const maxRanges = 1024

// Region is a part of the guest's memory in a VMM's address space: a part of its snapshot's file, mapped privately.
type Region struct {
	layer.Extent
	Pid     int
	Address int64
	file    string
}

// FindRegions takes the largest private mapping of a file for the guest's. It has several if the guest has more than 3 GiB.
func FindRegions(pid int, size int64) ([]Region, error) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		return nil, err
	}
	var regions []Region
	for line := range strings.Lines(string(maps)) {
		if !strings.Contains(line, " rw-p ") {
			continue
		}
		var start, end, offset, inode uint64
		var device string
		if _, err := fmt.Sscanf(line, "%x-%x rw-p %x %s %d", &start, &end, &offset, &device, &inode); err == nil && inode != 0 {
			regions = append(regions, Region{layer.Extent{Offset: int64(offset), Length: int64(end - start)}, pid, int64(start), fmt.Sprint(device, " ", inode)})
		}
	}
	largest := slices.MaxFunc(append(regions, Region{}), func(a, b Region) int { return cmp.Compare(a.Length, b.Length) })
	regions = slices.DeleteFunc(regions, func(r Region) bool { return r.file != largest.file })
	for _, region := range regions {
		size -= region.Length
	}
	if size != 0 {
		return nil, errors.New("the VMM has no mapping of the guest's memory")
	}
	return regions, nil
}

// Transfer reads or writes extents of the region, whose bytes follow each other in buffer.
func (r Region) Transfer(call func(int, []unix.Iovec, []unix.RemoteIovec, uint) (int, error), extents []layer.Extent, buffer []byte) error {
	for batch := range slices.Chunk(extents, maxRanges) {
		remote := make([]unix.RemoteIovec, len(batch))
		for i, extent := range batch {
			if extent.Offset < r.Offset || extent.Length <= 0 || extent.End() > r.End() {
				return fmt.Errorf("%d bytes at %d are outside the guest's memory", extent.Length, extent.Offset)
			}
			remote[i] = unix.RemoteIovec{Base: uintptr(r.Address + extent.Offset - r.Offset), Len: int(extent.Length)}
		}
		total := layer.Total(batch)
		n, err := call(r.Pid, []unix.Iovec{{Base: &buffer[0], Len: uint64(total)}}, remote, 0)
		if err == nil && int64(n) != total {
			err = unix.EFAULT
		}
		if errors.Is(err, unix.EPERM) {
			err = fmt.Errorf("%w (kernel.yama.ptrace_scope forbids it)", err)
		}
		if err != nil {
			return fmt.Errorf("reaching the VMM's memory: %w", err)
		}
		buffer = buffer[total:]
	}
	return nil
}

// Patches are the pages in which a guest differs from the file that its VMM maps.
type Patches struct {
	extents []layer.Extent
	content []byte
}

// ReadPatches takes pieces in the order of their offsets.
func ReadPatches(pieces []layer.Piece) (Patches, error) {
	reader, err := layer.NewReader(pieces)
	if err != nil {
		return Patches{}, err
	}
	defer reader.Close()
	p := Patches{extents: layer.Extents(pieces), content: make([]byte, layer.TotalOf(pieces))}
	rest := p.content
	for _, extent := range p.extents {
		if _, err := reader.ReadAt(rest[:extent.Length], extent.Offset); err != nil {
			return Patches{}, err
		}
		rest = rest[extent.Length:]
	}
	return p, nil
}

// Apply is for a VMM that has mapped a guest's memory of that size, and has not read it yet.
func (p Patches) Apply(pid int, size int64) error {
	if len(p.extents) == 0 {
		return nil
	}
	regions, err := FindRegions(pid, size)
	if err != nil {
		return err
	}
	slices.SortFunc(regions, func(a, b Region) int { return cmp.Compare(a.Offset, b.Offset) })
	rest := p.content
	for _, region := range regions {
		var within []layer.Extent
		for _, extent := range p.extents {
			if from, to := max(extent.Offset, region.Offset), min(extent.End(), region.End()); from < to {
				within = append(within, layer.Extent{Offset: from, Length: to - from})
			}
		}
		if err := region.Transfer(unix.ProcessVMWritev, within, rest); err != nil {
			return err
		}
		rest = rest[layer.Total(within):]
	}
	if len(rest) > 0 {
		return fmt.Errorf("%d bytes of the patches are outside the guest's memory", len(rest))
	}
	return nil
}
