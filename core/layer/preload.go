package layer

import (
	"os"

	"golang.org/x/sys/unix"
)

// Preload reads a file's data into the page cache, at the cost of this process's cgroup.
func Preload(file *os.File) error {
	extents, err := DataExtents(file)
	if err != nil || len(extents) == 0 {
		return err
	}
	mapping, err := unix.Mmap(int(file.Fd()), 0, int(extents[len(extents)-1].End()), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	for _, extent := range extents {
		data := mapping[extent.Offset&^int64(os.Getpagesize()-1) : extent.End()]
		if unix.Madvise(data, unix.MADV_POPULATE_READ) != nil {
			_ = unix.Madvise(data, unix.MADV_WILLNEED) // before Linux 5.14; it is only a hint
		}
	}
	return unix.Munmap(mapping)
}
