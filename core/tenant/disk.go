package tenant

import (
	"time"

	"github.com/forkd/forkd/core/errdefs"
)

// MeterInterval is how often the disks that guests write to are measured.
const MeterInterval = time.Second

// ChargeDisk counts bytes against an owner's quota, or refuses them if they do not fit.
// With 0 it refuses an owner who is past the quota already.
func (r *Registry) ChargeDisk(owner string, bytes int64) error {
	if owner == Admin {
		return nil
	}
	limit, elsewhere := r.SettingsOf(owner).Quota.DiskMiB, r.diskElsewhere(owner)
	r.mu.Lock()
	defer r.mu.Unlock()
	if used := r.disk[owner] + elsewhere; limit != nil && bytes >= 0 && bytes > *limit<<20-used {
		if bytes == 0 {
			return errdefs.OverQuota.Errorf("tenant %s has %d MiB on disk, and its max_disk_mib is %d", owner, ceilMiB(used), *limit)
		}
		return errdefs.OverQuota.Errorf("tenant %s has %d MiB on disk and needs %d more, and its max_disk_mib is %d", owner, ceilMiB(used), ceilMiB(bytes), *limit)
	}
	r.count(owner, bytes)
	return nil
}

// CountDisk is ChargeDisk for bytes that cannot be refused, or when negative for those that were freed.
// The counts are not stored: whoever keeps a tenant's data reports it at start-up.
func (r *Registry) CountDisk(owner string, bytes int64) {
	if owner == Admin {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.count(owner, bytes)
}

func (r *Registry) count(owner string, bytes int64) {
	if r.disk[owner] += bytes; r.disk[owner] == 0 {
		delete(r.disk, owner)
	}
}

// DiskBytes is what a tenant occupies on this node.
func (r *Registry) DiskBytes(owner string) int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.disk[owner]
}

func ceilMiB(bytes int64) int64 { return (bytes + 1<<20 - 1) >> 20 }
