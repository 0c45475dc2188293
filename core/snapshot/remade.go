package snapshot

// The memory of a built snapshot is a cache. On a host that cannot restore it, or has a newer agent, the disk is booted and the
// recipe is run. The result is a snapshot without a tag, which lasts as long as the original does.

// AgentRevision rises when the agent gets a fix that stored snapshots should have too. Those that can be remade then are.
const AgentRevision = 4

// CanUpgradeAgent reports whether a remake would give the snapshot a newer agent. That comes with the modules of forkd's own kernel.
func (c *Catalog) CanUpgradeAgent(m *Manifest) bool {
	return m.AgentRevision < AgentRevision && m.Machine.Kernel == c.stockKernel
}

func (c *Catalog) isCurrent(m *Manifest) bool {
	return c.Platform().Restores(m.Hypervisor) && !c.CanUpgradeAgent(m)
}

// IsStale reports whether a snapshot has yet to be remade for this host.
func (c *Catalog) IsStale(m *Manifest) bool {
	return c.index.remade.Get(m.ID) == "" && m.Remakeable && !c.isCurrent(m)
}

// AcquireLocal returns, acquired, what to restore in place of an acquired snapshot, or nil if that has yet to be remade.
func (c *Catalog) AcquireLocal(source *Manifest) *Manifest {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.IsStale(source) {
		return nil
	}
	return c.index.acquire(c.index.byID[c.index.localOf(source)])
}
