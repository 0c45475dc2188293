package snapshot

import (
	"context"

	"github.com/forkd/forkd/core/base/label"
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

// Pools returns them by the snapshot's id. usual is the size for the default snapshot, unless that has its own.
func (c *Catalog) Pools(usual int) map[string]Pooled {
	c.mu.Lock()
	defer c.mu.Unlock()
	pools := map[string]Pooled{}
	for _, found := range c.index.byTag {
		m, size := found.manifest, 0
		if m.PoolSize != nil {
			size = *m.PoolSize
		} else if m.Owner == tenant.Admin && m.Tag == label.DefaultTag {
			size = usual
		}
		if size > 0 && !found.absent {
			pools[c.index.localOf(m)] = Pooled{m.Tag, size}
		}
	}
	return pools
}
