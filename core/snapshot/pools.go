package snapshot

import (
	"context"
	"fmt"

	"github.com/forkd/forkd/core/tenant"
)

// Pooled is a snapshot of which children are to be kept ready.
type Pooled struct {
	Tag  string
	Size int
}

// SetPoolSize is for one of the administrator's snapshots. The size stays with the tag when that is built anew.
func (c *Catalog) SetPoolSize(tag string, size int) error {
	_, err := c.amend(tenant.As(context.Background(), tenant.Admin), tag, func(naming *Naming) { naming.PoolSize = &size })
	return err
}

// Pools returns them by the snapshot's id. usual gives the size for one that has none of its own. It must not call the catalog.
func (c *Catalog) Pools(usual func(id string, named Naming) int) map[string]Pooled {
	c.mu.Lock()
	defer c.mu.Unlock()
	pools := map[string]Pooled{}
	for _, found := range c.index.byTag {
		m, id := found.manifest, c.index.localOf(found.manifest)
		size := usual(id, m.Naming)
		if m.PoolSize != nil {
			size = *m.PoolSize
		}
		if size > 0 && !found.absent {
			pools[id] = Pooled{m.Tag, size}
		}
		for _, variant := range c.index.variants[m.ID] {
			v := variant.manifest
			if size := usual(v.ID, v.Naming); size > 0 {
				pools[v.ID] = Pooled{fmt.Sprintf("%s (%d vCPUs, %d MiB)", m.Tag, v.Machine.VCPUs, v.Machine.MemoryMiB), size}
			}
		}
	}
	return pools
}

// BeforeDelete names a function that lets go of a snapshot's pool. A snapshot that nothing holds can be deleted even on a full disk.
func (c *Catalog) BeforeDelete(release func(id string)) { c.beforeDelete.Store(&release) }
