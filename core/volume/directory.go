package volume

import (
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/tenant"
)

// entryCost is what each name counts for, and the unit of a file's size.
const entryCost = 4096

// directory is what all users of a volume or a host directory have in common.
type directory struct {
	// Record is zero for a host directory, in which nothing is counted.
	Record
	dir     string
	tenants *tenant.Registry
	limit   int64
	// holds counts the sandboxes that mount it or are about to. The Manager's mu guards it.
	holds int

	// mu is held through each change, which makes the count exact and an append atomic.
	mu     sync.Mutex
	used   int64
	erased bool
	// open counts the handles of each inode. A file without a name counts until its last is closed.
	open   map[uint64]int
	grants []*grant
}

func (f *directory) isHost() bool { return f.ID == "" }

func (f *directory) locked(work func() error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return work()
}

func (f *directory) status() Status {
	f.mu.Lock()
	defer f.mu.Unlock()
	sandboxes := []string{}
	for _, g := range f.grants {
		sandboxes = append(sandboxes, g.sandbox)
	}
	slices.Sort(sandboxes)
	return Status{Record: f.Record, Bytes: f.used, Sandboxes: slices.Compact(sandboxes)}
}

// cost counts holes too, so that filling one needs no space.
func cost[Size int64 | uint64](size Size) int64 {
	const beyondAnyLimit = 1 << 60
	return (int64(min(size, beyondAnyLimit)) + entryCost - 1) / entryCost * entryCost
}

func contentCost(attr *wire.VolumeAttr) int64 {
	if !isKind(attr, unix.S_IFREG) {
		return 0
	}
	return cost(attr.GetSize())
}

// grow needs mu. It refuses what is past a limit, and never a negative amount.
func (f *directory) grow(bytes int64) error {
	switch {
	case f.isHost():
		return nil
	case f.erased:
		return notFound(f.Name)
	case bytes <= 0:
		f.count(bytes)
		return nil
	case f.used+bytes > f.limit:
		return errdefs.DiskFull.Errorf("volume %s is full: it may hold %d MiB (limits.volume_bytes)", f.Name, f.limit>>20)
	}
	err := f.tenants.ChargeDisk(f.Tenant, bytes)
	if err == nil {
		f.used += bytes
	}
	return err
}

// count is grow for what has happened already.
func (f *directory) count(bytes int64) {
	if bytes != 0 && !f.isHost() && !f.erased {
		f.used += bytes
		f.tenants.CountDisk(f.Tenant, bytes)
	}
}

// hold needs mu. A file that has lost its name was written off then.
func (f *directory) hold(attr *wire.VolumeAttr) {
	if f.open[attr.GetInode()]++; f.open[attr.GetInode()] == 1 && attr.GetLinks() == 0 {
		f.count(contentCost(attr))
	}
}

// release closes a file that is held.
func (f *directory) release(file *os.File, inode uint64) {
	defer file.Close() // after the unlock, since freeing a large file takes long
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.open[inode]--; f.open[inode] == 0 {
		delete(f.open, inode)
		if attr, err := statAt(file, ""); err == nil && attr.GetLinks() == 0 {
			f.count(-contentCost(attr))
		}
	}
}

// unnamed needs mu, and takes a file as it was before it lost a name.
func (f *directory) unnamed(attr *wire.VolumeAttr) {
	f.count(-entryCost)
	if attr.GetLinks() == 1 && f.open[attr.GetInode()] == 0 {
		f.count(-contentCost(attr))
	}
}

// measure is for start-up.
func (f *directory) measure() {
	total, seen := int64(entryCost), map[uint64]bool{}
	top, err := os.Open(f.dir)
	if err == nil {
		defer top.Close()
		err = walk(top, func(e entry) error {
			if total += entryCost; !seen[e.attr.GetInode()] {
				total += contentCost(e.attr)
			}
			if e.attr.GetLinks() > 1 && isKind(e.attr, unix.S_IFREG) {
				seen[e.attr.GetInode()] = true
			}
			return nil
		})
	}
	if err != nil && !os.IsNotExist(err) {
		slog.Error("a volume cannot be measured, and counts as full", "volume", f.ID, "error", err)
		total = max(total, f.limit)
	}
	f.count(total)
}

func (f *directory) erase() error {
	f.mu.Lock()
	f.count(-f.used)
	f.erased = true
	f.mu.Unlock()
	return os.RemoveAll(f.dir)
}

// space is what df shows.
func (f *directory) space() (total, free uint64, err error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(f.dir, &disk); err != nil {
		return 0, 0, &fs.PathError{Op: "statfs", Path: f.dir, Err: err}
	}
	total, free = disk.Blocks*uint64(disk.Bsize), disk.Bavail*uint64(disk.Bsize)
	if f.isHost() {
		return total, free, nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	free = min(free, uint64(max(f.limit-f.used, 0)))
	return uint64(f.used) + free, free, nil
}
