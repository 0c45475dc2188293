package agent

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"os"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/guest/wire"
)

// memoryLayout is empty for a kernel that does not describe itself, and for memory with more than one gap.
func memoryLayout() *wire.Layout {
	const gapEnd = 4 << 30
	layout := &wire.Layout{}
	if _, err := fmt.Sscanf(fsutil.Text("/sys/kernel/vmcoreinfo"), "0x%x", &layout.Vmcoreinfo); err != nil {
		return &wire.Layout{}
	}
	for line := range strings.Lines(fsutil.Text("/proc/iomem")) {
		var first, last int64
		if _, err := fmt.Sscanf(line, "%x-%x : System RAM", &first, &last); err != nil || first < gapEnd {
			continue
		} else if first != gapEnd {
			return &wire.Layout{}
		}
		layout.HighBytes = last + 1 - first
	}
	return layout
}

// From linux/fsmap.h.
const (
	ioctlGetFSMap              = 0xc0c0583b
	mapSpecialOwner, mapIsLast = 0x10, 0x20
	mapOwnerFree               = 1
)

type mapRecord struct {
	device, flags                   uint32
	physical, owner, offset, length uint64
	_                               [3]uint64
}

// freeBlocks asks the file system of a directory. A block counts as free once the journal has its release.
func freeBlocks(dir string, among *wire.Ranges) (*wire.Ranges, error) {
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	var status unix.Stat_t
	if err := unix.Fstat(fd, &status); err != nil {
		return nil, err
	}
	var query struct {
		_, _, capacity, count uint32
		_                     [6]uint64
		from, to              mapRecord
		records               [256]mapRecord
	}
	free := &wire.Ranges{}
	var reached int64
	for _, asked := range among.GetRanges() {
		end := asked.GetOffset() + asked.GetLength()
		query.capacity, query.from = uint32(len(query.records)), mapRecord{device: uint32(status.Dev), physical: uint64(asked.GetOffset())}
		query.to = mapRecord{device: uint32(status.Dev), flags: math.MaxUint32, physical: uint64(end - 1), owner: math.MaxUint64, offset: math.MaxUint64}
		for len(free.Ranges) < wire.MaxRanges-len(query.records) {
			if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), ioctlGetFSMap, uintptr(unsafe.Pointer(&query))); errno != 0 {
				return nil, fmt.Errorf("listing the free blocks: %w", errno)
			}
			for _, record := range query.records[:query.count] {
				from, to := max(int64(record.physical), reached), min(int64(record.physical+record.length), end)
				if query.from = record; record.flags&mapSpecialOwner != 0 && record.owner == mapOwnerFree && from < to {
					free.Ranges, reached = append(free.Ranges, &wire.Ranges_Range{Offset: from, Length: to - from}), to
				}
			}
			if query.count == 0 || query.from.flags&mapIsLast != 0 {
				break
			}
		}
	}
	return free, nil
}

// reclaim loads the balloon's driver only now, since in each child of a template it would report all the memory that was never used.
func reclaim(request *wire.Reclaim) error {
	var system unix.Sysinfo_t
	if err := errors.Join(unix.Sysinfo(&system), modprobe("virtio_balloon")); err != nil {
		return err
	}
	// Small blocks give back more. But each may become a mapping of the VMM's, which can have only so many.
	const leastOrder, mostOrder, mostBlocks = 4, 9, 16384
	order := min(max(bits.Len64(system.Totalram*uint64(system.Unit)/uint64(os.Getpagesize())/mostBlocks), leastOrder), mostOrder)
	_ = writeSetting("/sys/module/page_reporting/parameters", "page_reporting_order", order) // the default works too
	if !request.GetCache() {
		return nil
	}
	_, rest, _ := strings.Cut(fsutil.Text("/proc/meminfo"), "Inactive(file):")
	var inactiveKiB int64
	if _, err := fmt.Sscan(rest, &inactiveKiB); err != nil {
		return err
	}
	if err := writeSetting("/sys/fs/cgroup", "memory.reclaim", inactiveKiB<<10); !errors.Is(err, unix.EAGAIN) { // which means that it got less
		return err
	}
	return nil
}
