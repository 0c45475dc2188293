package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"reflect"
	"sync"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
)

// eachOwned runs an action on all of an owner's sandboxes together, so that one that is busy holds up no other.
func (m *Manager) eachOwned(owner string, act func(*Sandbox) error) error {
	all := m.All()
	failures := make([]error, len(all))
	var group sync.WaitGroup
	for i, s := range all {
		if s.Record().Tenant == owner {
			group.Go(func() {
				if err := act(s); !errors.Is(err, errdefs.NotFound) {
					failures[i] = err
				}
			})
		}
	}
	group.Wait()
	return errors.Join(failures...)
}

func (m *Manager) eraseTenant(ctx context.Context) error {
	defer m.AwaitErasures() // of those that another call has killed, which may still use the tenant's volumes
	return m.eachOwned(tenant.Caller(ctx), func(s *Sandbox) error { return m.Kill(ctx, s.ID) })
}

// bounded narrows a sandbox's policy to its tenant's.
func (n networks) bounded(record Record) Network {
	if record.Tenant == tenant.Admin || !n.Launcher.Connected() {
		return record.Network
	}
	narrowed, _ := record.Network.Narrow(n.Tenants.SettingsOf(record.Tenant).Network)
	return narrowed
}

// ApplyTenantPolicy holds a tenant's running sandboxes to its network policy, after that has changed.
func (m *Manager) ApplyTenantPolicy(ctx context.Context, owner string) error {
	return m.eachOwned(owner, func(s *Sandbox) error {
		return s.LockRecord(ctx, func(e *Editor) error {
			if s.Guest() == nil && s.incoming == nil {
				return nil
			}
			egress, err := m.networks.unseal(s.Record())
			return errors.Join(err, e.setLinks(ctx, egress))
		})
	})
}

// catchUp applies to new sandboxes what became of their tenant while they could not be found. policy is what they started with.
func (m *Manager) catchUp(ctx context.Context, like Record, policy Network) error {
	if like.Tenant == tenant.Admin {
		return nil
	}
	ctx = tenant.As(context.WithoutCancel(ctx), like.Tenant)
	if owner, err := m.Tenants.Get(like.Tenant); err != nil || owner.Deleting {
		return errors.Join(errdefs.NotFound.Errorf("tenant %s was deleted", like.Tenant), m.eraseTenant(ctx))
	}
	if !reflect.DeepEqual(policy, m.networks.bounded(like)) {
		if err := m.ApplyTenantPolicy(ctx, like.Tenant); err != nil {
			slog.Error("holding new sandboxes to their tenant's network policy", "tenant", like.Tenant, "error", err)
		}
	}
	return nil
}
