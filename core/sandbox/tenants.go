package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
)

const overDiskReason = "its disk grew while its tenant was past max_disk_mib"

// VisibleTo reports whether a caller may know of the sandbox. The administrator knows of all.
func (r Record) VisibleTo(caller string) bool { return caller == tenant.Admin || caller == r.Tenant }

// asOwner has the names that a call uses, and the bytes that it stores, be the sandbox's tenant's, whoever makes it.
func (s *sandbox) asOwner(ctx context.Context) context.Context {
	record, _ := s.current()
	return tenant.As(ctx, record.Tenant)
}

// eachOwned runs an action on all of an owner's sandboxes together, so that one that is busy holds up no other.
func (m *Manager) eachOwned(owner string, act func(id string) error) error {
	all := m.all()
	failures := make([]error, len(all))
	var group sync.WaitGroup
	for i, s := range all {
		if record, _ := s.current(); record.Tenant == owner {
			group.Go(func() {
				if err := act(record.ID); !errors.Is(err, errdefs.NotFound) {
					failures[i] = err
				}
			})
		}
	}
	group.Wait()
	return errors.Join(failures...)
}

func (m *Manager) eraseTenant(ctx context.Context) error {
	return m.eachOwned(tenant.Caller(ctx), func(id string) error { return m.Kill(ctx, id) })
}

// bounded narrows a sandbox's policy to its tenant's.
func (m *Manager) bounded(record Record) Network {
	if record.Tenant == tenant.Admin || !m.parts.Runner.Connected() {
		return record.Network
	}
	narrowed, _ := record.Network.Narrow(m.parts.Tenants.SettingsOf(record.Tenant).Network)
	return narrowed
}

// Rebound holds a tenant's running sandboxes to its network policy, after that has changed.
func (m *Manager) Rebound(ctx context.Context, owner string) error {
	return m.eachOwned(owner, func(id string) error {
		_, err := m.change(ctx, id, func(s *sandbox) error { return m.rebound(ctx, s) })
		return err
	})
}

func (m *Manager) rebound(ctx context.Context, s *sandbox) error {
	record, inst := s.current()
	if inst == nil {
		return nil
	}
	egress, err := m.unseal(record)
	return errors.Join(err, inst.SetEgress(ctx, egress))
}

// catchUp applies to new sandboxes what became of their tenant while they could not be found. policy is what they started with.
func (m *Manager) catchUp(ctx context.Context, like Record, policy Network) error {
	if like.Tenant == tenant.Admin {
		return nil
	}
	ctx = tenant.As(context.WithoutCancel(ctx), like.Tenant)
	if owner, err := m.parts.Tenants.Get(like.Tenant); err != nil || owner.Deleting {
		return errors.Join(errdefs.NotFound.Errorf("tenant %s was deleted", like.Tenant), m.eraseTenant(ctx))
	}
	if !reflect.DeepEqual(policy, m.bounded(like)) {
		if err := m.Rebound(ctx, like.Tenant); err != nil {
			slog.Error("holding new sandboxes to their tenant's network policy", "tenant", like.Tenant, "error", err)
		}
	}
	return nil
}

// CountOwned returns how many of an owner's sandboxes are in each state.
func (m *Manager) CountOwned(owner string) map[State]int {
	counts := map[State]int{}
	for _, s := range m.all() {
		if record, _ := s.current(); record.Tenant == owner {
			counts[record.State]++
		}
	}
	return counts
}

// meterDisks charges tenants for what their guests write. The host learns of a
// write only afterwards, so a guest that goes on past the quota is paused.
func (m *Manager) meterDisks(ctx context.Context) {
	for ticks := time.Tick(tenant.MeterInterval); ; {
		for _, s := range m.measureDisks(ctx) {
			if record, _ := s.current(); record.State == Running && m.parts.Tenants.ChargeDisk(record.Tenant, 0) != nil && s.stopping.CompareAndSwap(false, true) {
				go m.pauseOverQuota(s, record.ID)
			}
		}
		select {
		case <-ticks:
		case <-ctx.Done():
			return
		}
	}
}

// measureDisks returns the sandboxes whose disks have grown.
func (m *Manager) measureDisks(ctx context.Context) (grown []*sandbox) {
	byInstance := map[string]*sandbox{}
	for _, s := range m.all() {
		if record, _ := s.current(); record.Tenant != tenant.Admin && record.Instance != "" {
			byInstance[record.Instance] = s
		}
	}
	if len(byInstance) == 0 {
		return nil
	}
	sizes := m.parts.Runner.MeasureDisks(ctx, slices.Collect(maps.Keys(byInstance))...)
	for id, s := range byInstance {
		bytes, measured := sizes[id]
		s.mu.Lock()
		if measured && s.record.Instance == id {
			if bytes > s.diskBytes {
				grown = append(grown, s)
			}
			m.countDisk(s, bytes)
		}
		s.mu.Unlock()
	}
	return grown
}

// countDisk needs mu.
func (m *Manager) countDisk(s *sandbox, bytes int64) {
	m.parts.Tenants.CountDisk(s.record.Tenant, bytes-s.diskBytes)
	s.diskBytes = bytes
}

func (m *Manager) pauseOverQuota(s *sandbox, id string) {
	defer s.stopping.Store(false)
	ctx := context.Background()
	_, err := m.change(ctx, id, func(s *sandbox) error {
		// A capture has its data twice for a moment, and this may have waited for one.
		m.measureDisks(ctx)
		if record, _ := s.current(); record.State != Running || m.parts.Tenants.ChargeDisk(record.Tenant, 0) == nil {
			return nil
		}
		if err := m.pause(ctx, s); err != nil {
			return err
		}
		return m.amend(s, func(record *Record) { record.Reason = overDiskReason })
	})
	if err != nil && !errors.Is(err, errdefs.NotFound) {
		slog.Warn("pausing a sandbox whose tenant is past its disk quota", "sandbox", id, "error", err)
	}
}
