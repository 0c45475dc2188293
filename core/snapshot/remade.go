package snapshot

import (
	"context"
	"errors"

	"github.com/forkd/forkd/core/vm"
)

// The memory of a built snapshot is a cache. On a host that cannot restore it, or has a newer agent, the disk is booted and the
// recipe is run. The result is a snapshot without a tag, which lasts as long as the original does.

// agentRevision rises when the agent gets a fix that stored snapshots should have too. Those that can be remade then are.
const agentRevision = 1

// CanUpgradeAgent reports whether a remake would give the snapshot a newer agent. That comes with the modules of forkd's own kernel.
func (c *Catalog) CanUpgradeAgent(m *Manifest) bool {
	return m.AgentRevision < agentRevision && m.Machine.Kernel == c.stockKernel
}

func (c *Catalog) isCurrent(m *Manifest) bool {
	return c.Platform().Restores(m.Hypervisor) && !c.CanUpgradeAgent(m)
}

// IsStale reports whether a snapshot has yet to be remade for this host.
func (c *Catalog) IsStale(m *Manifest) bool {
	_, remade := c.remade.Load(m.ID)
	return !remade && m.Remakeable && !c.isCurrent(m)
}

// localOf returns the id of the snapshot that is restored in place of m.
func (c *Catalog) localOf(m *Manifest) string {
	if id, ok := c.remade.Load(m.ID); ok {
		return id.(string)
	}
	return m.ID
}

// AcquireLocal returns, held, what to restore in place of a held snapshot, or nil if that has yet to be remade.
func (c *Catalog) AcquireLocal(source *Manifest) *Manifest {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.IsStale(source) {
		return nil
	}
	return c.take(c.byID[c.localOf(source)])
}

// addRemade has the original hold a snapshot that was remade for this host. It follows add.
func (c *Catalog) addRemade(added *entry) {
	m := added.manifest
	if original := c.byID[m.RemadeFrom]; original != nil && c.IsStale(original.manifest) && c.isCurrent(m) {
		c.remade.Store(m.RemadeFrom, m.ID)
		added.refs++
	}
}

// dropRemade ends that hold. It needs the lock.
func (c *Catalog) dropRemade(original *Manifest, unused *garbage) {
	if id, ok := c.remade.LoadAndDelete(original.ID); ok {
		remade := c.byID[id.(string)]
		remade.refs--
		c.collect(remade, unused)
	}
}

// IsRemadeFree reports whether its stand-in counts against no quota. One that was built here needs that only after
// the host has changed, which must not lock its owner out. One that a tenant has unpacked is that tenant's choice.
func (m *Manifest) IsRemadeFree() bool { return m.Inputs != "" }

// BeginRemake returns a site that will boot a held snapshot's disk in a machine. Close it when done with it.
func (b *Builder) BeginRemake(ctx context.Context, original *Manifest, machine vm.Machine) (*Session, error) {
	d, err := b.Catalog.newDraft(ctx, Naming{})
	if err != nil {
		return nil, err
	}
	d.isCopy = original.IsRemadeFree()
	s := &Session{builder: b, draft: d, remaking: true}
	s.SetBase(machine, original)
	return s, nil
}

// FinishRemake does the work, and saves the result as the original's stand-in on this host.
func (s *Session) FinishRemake(ctx context.Context, work Work) error {
	c, original := s.builder.Catalog, s.head
	manifest, _, err := s.workAndSave(ctx, s.draft, Step{Work: work})
	if err := errors.Join(err, s.stop(ctx)); err != nil {
		return err
	}
	manifest.RemadeFrom, manifest.Ancestors, manifest.Brought = original.ID, c.childOf(original).Ancestors, original.Brought
	manifest.Defaults, manifest.Recipe = original.Defaults, original.Recipe
	_, err = s.draft.publish(ctx, manifest)
	return err
}
